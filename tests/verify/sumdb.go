// Checks Tenure's checkpoints and proofs with the packages that Go uses for its own checksum database.
//
// It reads JSON objects, and prints a line for each: "ok", or what is wrong. The argument is the log's verifier key.
package main

import (
	"encoding/json"
	"fmt"
	"log"
	"os"
	"strings"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
)

// A claim is that the checkpoint extends an earlier one, or else that it has a leaf.
type claim struct {
	Checkpoint string
	Earlier    string
	Leaf       []byte
	Index      int64
	Hashes     []tlog.Hash
}

func open(checkpoint string, key note.Verifier) (tlog.Tree, error) {
	signed, err := note.Open([]byte(checkpoint), note.VerifierList(key))
	if err != nil {
		return tlog.Tree{}, err
	}
	// ParseTree knows only the origin of Go's own log.
	return tlog.ParseTree([]byte(strings.Replace(signed.Text, key.Name(), "go.sum database tree", 1)))
}

func check(each claim, key note.Verifier) error {
	tree, err := open(each.Checkpoint, key)
	if err != nil {
		return err
	}
	if each.Earlier == "" {
		return tlog.CheckRecord(each.Hashes, tree.N, tree.Hash, each.Index, tlog.RecordHash(each.Leaf))
	}
	earlier, err := open(each.Earlier, key)
	if err != nil {
		return err
	}
	return tlog.CheckTree(each.Hashes, tree.N, tree.Hash, earlier.N, earlier.Hash)
}

func main() {
	key, err := note.NewVerifier(os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	for claims := json.NewDecoder(os.Stdin); claims.More(); {
		var each claim
		if err := claims.Decode(&each); err != nil {
			log.Fatal(err)
		}
		if err := check(each, key); err != nil {
			fmt.Println(err)
		} else {
			fmt.Println("ok")
		}
	}
}
