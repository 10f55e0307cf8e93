"""For `run_script`: reads [grammar, texts] pairs, and prints the texts that xgrammar's masks allow."""

import json
import sys

import xgrammar

END = 256


def allows(compiled, text, bitmask):
    matcher = xgrammar.GrammarMatcher(compiled)
    for token in [*text.encode(), END]:
        matcher.fill_next_token_bitmask(bitmask)
        if not (bitmask[0, token // 32].item() >> token % 32) & 1 or not matcher.accept_token(token):
            return False
    return True


def main():
    vocabulary = [*(bytes([byte]) for byte in range(END)), b"</s>"]
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo(vocabulary, stop_token_ids=END), max_threads=1)
    bitmask = xgrammar.allocate_token_bitmask(1, len(vocabulary))
    languages = []
    for grammar, texts in json.load(sys.stdin):
        try:
            compiled = compiler.compile_grammar(grammar)
        except RuntimeError as error:
            languages.append(str(error))
        else:
            languages.append([text for text in texts if allows(compiled, text, bitmask)])
    json.dump(languages, sys.stdout)


if __name__ == "__main__":
    main()
