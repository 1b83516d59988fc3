/* Where a row, a page and a slot lie. */

INLINE void *row_of(const struct buffer *buffer, int64_t row) { return buffer->data + row * buffer->row_bytes; }

enum half_of_kv { KEYS, VALUES };

/* The page of a row's sequence that has that index, in the operation's cache group. */
INLINE char *page_of(const struct op *op, const struct step *step, int64_t row, int64_t index) {
    const struct table *table = step->rows[row].tables;
    for (int64_t group = 0; group < op->cache_group; group++) table = (const void *)(table->pages + table->count);
    const struct pool *pool = &step->pools[op->cache_group];
    return pool->kv + table->pages[index - table->first] * pool->page_bytes;
}

/* Where one head's key or value lies in the first slot of a page. */
INLINE char *plane_of(const struct op *op, const struct step *step, char *page, enum half_of_kv half, int64_t head) {
    int64_t plane = (op->layer * 2 + half) * op->kv_heads + head;
    return page + plane * step->page_size * op->head_size * number_bytes(step->paired);
}

/* Where an operation's part of a token's latent vector lies. */
INLINE char *latent_of(const struct op *op, const struct step *step, int64_t row, int64_t position) {
    const int64_t slot_offset = position % step->page_size * (step->pools[op->cache_group].page_bytes / step->page_size);
    return page_of(op, step, row, position / step->page_size) + slot_offset + op->offset * number_bytes(step->paired);
}
