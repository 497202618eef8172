"""Write tests/fixtures/tokenizers: the ids that `tokenizers` gives under each family's pipeline.

All pipelines share two small vocabularies, of bytes and of characters. Those are trained on the
test texts without any splitting, so their merges cross the ends of words, and a split in the wrong
place changes the ids.
"""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

FOLDER = Path(__file__).parent.parent / "tests/fixtures/tokenizers"
SPACE = "\u2581"
TEXTS = [
    "",
    " ",
    "finch",
    " a siskin,  a finch   ",
    "It's HERE, they'RE sure; we'll see McDonald's camelCaseName and HTTPServer'S log.",
    "12345678 and 3.14159, x2y \u0663\u0664\u0665\u0666 \u00bd",
    "one\n\ntwo \r\n\tthree\n  \n   four\u00a0\u3000five",
    "a/b.c;\n//d\n/(e) -> [f]!!\n\n?",
    "cafe\u0301 caf\u00e9 \u212b \u1112\u1161\u11ab q\u0323\u0307!",
    "\u0939\u093f\u0928\u094d\u0926\u0940 \u0e17\u0e35\u0e48 \u9ec4\u96c0 \u01c5a \U0001f426",
    "<s>one</s> two<s><s>three\n<think>\nfour</think>",
    f"{SPACE}marked<s>{SPACE}twice",
    "  <left> a \n<left> b <right> \n c<right>  <left>d",
]
# No merge leads to it, so only a pipeline that looks up whole words finds it.
WHOLE_WORD = "\u0120siskin"
ADDED = {
    "<s>": {"special": True},
    "</s>": {"special": True},
    "<think>": {},
    "</think>": {},
    "<left>": {"lstrip": True},
    "<right>": {"rstrip": True},
}

# As the models' own files have them.
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2 = LLAMA3.replace("{1,3}", "")
QWEN35 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT_OSS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DEEPSEEK_WORDS = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DEEPSEEK = [r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", DEEPSEEK_WORDS]

Json = dict[str, Any]


def byte_level(*steps: Json, words: bool = False) -> Json:
    last = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    return {"type": "Sequence", "pretokenizers": [*steps, last | {"use_regex": words}]}


def split(*regexes: str) -> Json:
    step = {"type": "Split", "behavior": "Isolated", "invert": False}
    return byte_level(*(step | {"pattern": {"Regex": regex}} for regex in regexes))


def digits(individual: bool) -> Json:
    return byte_level({"type": "Digits", "individual_digits": individual}, words=True)


def metaspace(scheme: str, splits: bool = False) -> Json:
    return {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": splits}


NFC = {"type": "NFC"}
PREPEND = {
    "type": "Sequence",
    "normalizers": [
        {"type": "Prepend", "prepend": SPACE},
        {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
    ],
}
# By llama.cpp's name, where it has one: the normalizer, the pre-tokenizer and `ignore_merges`.
Pipelines = dict[str, tuple[Json | None, Json | None, bool]]
BYTES: Pipelines = {
    "gpt-2": (None, byte_level(words=True), False),
    "smollm": (None, digits(True), False),
    "numbers": (None, digits(False), False),
    "dbrx": (None, split(LLAMA3), False),
    "llama-bpe": (None, split(LLAMA3), True),
    "qwen2": (None, split(QWEN2), False),
    "qwen2-composed": (NFC, split(QWEN2), False),
    "qwen35": (None, split(QWEN35), False),
    "qwen35-composed": (NFC, split(QWEN35), False),
    "tekken": (None, split(TEKKEN), True),
    "gpt-4o": (None, split(GPT_OSS), False),
    "deepseek-v3": (None, split(*DEEPSEEK), False),
}
CHARACTERS: Pipelines = {
    "prepend": (PREPEND, None, False),
    "first": (None, metaspace("first"), False),
    "always": (None, metaspace("always"), False),
    "never": (None, metaspace("never"), False),
    "words": (None, metaspace("always", splits=True), False),
}


def train(of_bytes: bool) -> Json:
    tokenizer = Tokenizer(models.BPE(byte_fallback=not of_bytes))
    start: Json
    if of_bytes:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        start = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
        start = {"special_tokens": [f"<0x{byte:02X}>" for byte in range(256)], "limit_alphabet": 60}
    # Every two neighbours get to merge. Text in angle brackets must not become a token.
    plain = [part for text in TEXTS if "<" not in text for part in [text, *pairs(text)]]
    trainer = trainers.BpeTrainer(vocab_size=640, max_token_length=5, show_progress=False, **start)
    tokenizer.train_from_iterator(plain, trainer)

    file: Json = json.loads(tokenizer.to_str())
    vocabulary = file["model"]["vocab"]
    if of_bytes:
        vocabulary[WHOLE_WORD] = len(vocabulary)
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    file["added_tokens"] = [
        {"id": token, "content": content, **flags, **ADDED[content]}
        for token, content in enumerate(ADDED, len(vocabulary))
    ]
    return file


def pairs(text: str) -> list[str]:
    return [text[at : at + 2] for at in range(len(text) - 1)]


def write(name: str, pipelines: Pipelines) -> None:
    file = train(of_bytes=pipelines is BYTES)
    cases: dict[str, Json] = {}
    for pipeline, (normalizer, pre_tokenizer, whole_words) in pipelines.items():
        stages = {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer}
        model = file["model"] | {"ignore_merges": whole_words}
        tokenizer = Tokenizer.from_str(json.dumps(file | stages | {"model": model}))
        ids = [tokenizer.encode(text).ids for text in TEXTS]
        assert all(ids != other["ids"] for other in cases.values()), f"{pipeline} is not told apart"
        cases[pipeline] = {**stages, "ignore_merges": whole_words, "ids": ids}
    fixture = {"texts": TEXTS, "tokenizer": file, "pipelines": cases}
    (FOLDER / f"{name}.json").write_text(json.dumps(fixture, separators=(",", ":")) + "\n")


def write_word_pieces() -> None:
    """BERT's tokenizer, with each of its normalizer's settings."""
    texts = [
        *TEXTS,
        "\u0130STANBUL \u039f\u0394\u039f\u03a3 Stra\u00dfe na\u00efve \u00c9cole",
        "a\x00b\x0bc\x85d\u200be\ufffdf\u00adg\ue000h\u2028i",
        "\u00ab$5+x^2\u00bb \u2014 \u20ac3\u3002\u9ec4a\U00020000 ##in [CLS]finch[sep] [MASK]",
        "a" * 100 + " " + "a" * 101 + " fin\u2603ch",
    ]
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    letters = sorted(set("".join(texts) + "".join(texts).lower()) - set("\u2603"))
    pieces = [*letters, "fin", "finch", "in", "ch", "sis", "kin", "cafe", "the", "Case", "aaa"]
    tokens = [*specials, *pieces, *(f"##{piece}" for piece in pieces)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.add_special_tokens(specials)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    settings: dict[str, Json] = {
        "uncased": {},
        "cased": {"lowercase": False},
        "accented": {"strip_accents": False},
        "bare": {"clean_text": False, "handle_chinese_chars": False},
    }
    cases: dict[str, Json] = {}
    for pipeline, options in settings.items():
        tokenizer.normalizer = normalizers.BertNormalizer(**options)
        file = json.loads(tokenizer.to_str())
        stages = {stage: file[stage] for stage in ["normalizer", "pre_tokenizer"]}
        ids = [tokenizer.encode(text).ids for text in texts]
        assert all(ids != other["ids"] for other in cases.values()), f"{pipeline} is not told apart"
        cases[pipeline] = {**stages, "ignore_merges": False, "ids": ids}
    fixture = {"texts": texts, "tokenizer": file, "pipelines": cases}
    (FOLDER / "pieces.json").write_text(json.dumps(fixture, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    write("bytes", BYTES)
    write("characters", CHARACTERS)
    write_word_pieces()
