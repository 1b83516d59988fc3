"""The work that llguidance may do for one token, which it does on the model thread.

A grammar that goes over one of llguidance's limits fails in mid-stream. So a schema is refused at a lower figure, which
leaves room for what a check cannot foresee. docs/performance.md gives the times that these limits allow.
"""

from llguidance import LLParserLimits

GENERATION_LIMITS = LLParserLimits(max_items_in_row=6000, step_max_items=75_000, step_lexer_fuel=1_000_000)
STRICT_TRIAL_LIMITS = LLParserLimits(step_lexer_fuel=150_000, max_lexer_states=30_000)
TRIAL_LIMITS = LLParserLimits(step_lexer_fuel=600_000, max_lexer_states=30_000)

MAX_ROW_ITEMS = 4800  # enough for an object with as many optional properties as the size limits allow
MAX_FORCED_BYTES = 10_000  # llguidance has no such limit, and it tokenizes all of the forced text again for each token
