//! No tokenizer, however damaged, may panic or take memory that its size does not account for.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::json;
use siskin_model::gguf::Vocabulary;
use siskin_text::Tokenizer;

use crate::support::{config, parse, seeded, tokenizer_file};

/// A sound tokenizer of this size takes up to half of it, to compile its patterns.
const MOST_BYTES: u64 = 8 << 20;
const TEXT: &str = "the <s> small  finch\u{301} 12";

/// The refusal, if there is one.
fn load_in_little_memory(
    load: impl FnOnce() -> siskin_model::Result<Tokenizer>,
    most_bytes: u64,
) -> Option<String> {
    let mut refusal = None;
    let memory = allocation_counter::measure(|| match load() {
        Ok(tokenizer) => {
            for token in tokenizer.encode(TEXT).unwrap() {
                // Whatever a damaged file lets through must decode without a panic.
                drop(tokenizer.bytes(token));
            }
        }
        Err(error) => refusal = Some(error.to_string()),
    });
    assert!(memory.bytes_max < most_bytes, "{memory:?} before {refusal:?}");
    refusal
}

fn refusal_of(file: &[u8]) -> Option<String> {
    // A buffer that doubles holds its old contents and twice their size at once.
    let most_bytes = MOST_BYTES + 3 * file.len() as u64;
    let refusal = load_in_little_memory(|| Ok(parse(file)?.0), most_bytes);
    refusal.inspect(|refusal| assert!(refusal.contains("tokenizer.json"), "{refusal}"))
}

#[test]
fn absurd_sizes_and_nesting_are_refused() {
    let split = |regex: &str| json!({ "type": "Split", "pattern": { "Regex": regex }, "behavior": "Isolated" });
    let long = format!("[{}0]", "0,".repeat(1 << 20));
    let deep = |depth| "[".repeat(depth) + &"]".repeat(depth);
    let first_step = "/pre_tokenizer/pretokenizers/0";
    let many = json!({ "type": "Sequence", "pretokenizers": vec![split("a"); 100] });
    for (place, value, words) in [
        ("/model/vocab/a", "2000000".into(), "far beyond"),
        ("/added_tokens/0/id", u32::MAX.to_string(), "far beyond"),
        ("/added_tokens/0/content", json!("a".repeat(1 << 20)).to_string(), "512 KiB"),
        ("/added_tokens", format!("[{}{{}}]", "{},".repeat(1 << 20)), "missing field"),
        ("/model/merges/0", long.clone(), "expected a string"),
        ("/model/merges/0", deep(100_000), "expected a string"),
        ("/model/vocab", deep(100_000), "unknown tokens"),
        ("/normalizer", long, "64 KiB"),
        ("/post_processor", deep(10_000), "recursion limit"),
        (first_step, many.to_string(), "8 patterns"),
        (first_step, split(&"a".repeat(10_000)).to_string(), "2 KiB"),
        (first_step, split(&"(".repeat(2000)).to_string(), "not valid"),
        (first_step, split(r"(\p{L}{999}){999}").to_string(), "not valid"),
    ] {
        let mut file = tokenizer_file("bytes", "qwen2");
        *file.pointer_mut(place).unwrap() = "PLACE".into();
        let refusal = refusal_of(file.to_string().replace("\"PLACE\"", &value).as_bytes());
        assert!(refusal.as_ref().is_some_and(|it| it.contains(words)), "{words}: {refusal:?}");
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_damaged_tokenizer_file_is_refused_by_name_or_still_works(
        (alphabet, pipeline) in select(&[("bytes", "qwen2"), ("characters", "first")][..]),
        place: Index,
        in_settings: bool,
        insertion in select(&["", "9999", "9999999", "99999999999999999999", "\"", "[[[[", "-", "é", "\\u0000"][..]),
        removed in 0..3usize,
    ) {
        let mut bytes = tokenizer_file(alphabet, pipeline).to_string().into_bytes();
        // The settings come first, and are a small part of the file.
        let at = place.index(if in_settings { 1500 } else { bytes.len() - 3 });
        bytes.splice(at..at + removed, insertion.bytes());
        refusal_of(&bytes);
    }

    #[test]
    fn any_tables_in_a_gguf_file_are_refused_by_name_or_work(
        model in select(&["gpt2", "llama", "gemma4"][..]),
        tokens in prop::collection::vec(select(vec![&b""[..], b"t", b"h", b"th", b"<s>", b"\xff", b"<0x20>", b" "]), 0..12),
        merges in prop::collection::vec(select(&["t h", "t h", "t h", "", " ", "t ", "h t"][..]), 0..3),
        kinds in prop::collection::vec(0..8u8, 0..14),
        scores in prop::collection::vec(prop::num::f32::ANY, 8..14),
    ) {
        let mut vocabulary = Vocabulary { kinds, scores, ..Vocabulary::default() };
        tokens.iter().for_each(|token| vocabulary.tokens.push(token));
        merges.iter().for_each(|merge| vocabulary.merges.push(merge.as_bytes()));
        let config = config(json!({ "tokenizer.ggml.model": model, "tokenizer.ggml.pre": "gpt-2" }));
        let load = || Ok(Tokenizer::from_gguf(&config, vocabulary)?.0);
        let refusal = load_in_little_memory(load, MOST_BYTES);
        prop_assert!(refusal.is_none_or(|refusal| refusal.contains("model.gguf")));
    }
}
