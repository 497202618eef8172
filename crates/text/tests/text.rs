//! The tokenizer and the template against transformers, from both file formats.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde::Deserialize;
use siskin_model::testing::skip;
use siskin_model::{Checkpoint, LocalFolder, describe, gguf};
use siskin_text::{Text, Tokenizer, Turn};

#[derive(Deserialize)]
struct Reference {
    texts: Vec<(String, Vec<u32>)>,
    chat_tokens: Vec<u32>,
}

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures")
}

static MODELS: LazyLock<Vec<(Text, Reference)>> = LazyLock::new(|| {
    let forms = ["gemma4", "granite"]
        .map(|family| [(family, "hf", None), (family, "", Some("model.gguf"))]);
    let load = |&(family, form, gguf): &(&str, &str, _)| {
        let folder = LocalFolder(fixtures().join(family).join(form));
        let checkpoint = Checkpoint::read(&folder, gguf).unwrap();
        let spec = describe(&checkpoint).unwrap().0;
        let reference = fs::read(fixtures().join(family).join("reference.json")).unwrap();
        (
            Text::load(&folder, checkpoint, &spec).unwrap(),
            serde_json::from_slice(&reference).unwrap(),
        )
    };
    forms.as_flattened().iter().map(load).collect()
});

fn decode(tokenizer: &Tokenizer, tokens: &[u32]) -> String {
    String::from_utf8(tokens.iter().flat_map(|&token| tokenizer.bytes(token)).collect()).unwrap()
}

#[test]
fn texts_and_chats_get_the_tokens_that_transformers_gives() {
    for (text, reference) in &*MODELS {
        for (input, tokens) in &reference.texts {
            assert_eq!(&text.tokenizer.encode(input).unwrap(), tokens, "{input:?}");
        }
        let chat = [("system", "Be brief. "), ("user", "Where do siskins nest?")];
        let turns = chat.map(|(role, content)| Turn { role, content });
        assert_eq!(text.encode_chat(&turns).unwrap(), reference.chat_tokens);
    }
}

#[test]
fn gemma_starts_raw_text_once_and_stops_at_the_end_of_a_turn() {
    for (text, _) in &MODELS[..2] {
        assert_eq!(text.encode_raw("a").unwrap()[0], 0);
        assert_eq!(text.encode_raw("<bos>a").unwrap(), text.encode_raw("a").unwrap());
        assert!(text.stop_tokens.contains(&text.tokenizer.id("<turn|>").unwrap()));
    }
    assert_eq!(MODELS[2].0.encode_raw("a").unwrap().len(), 1);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_message_stays_text_and_decodes_to_itself(message in "(<eos>|<turn\\|>|<|\u{fdd0}|the | |\n|[^\u{2581}]){0,30}") {
        for (Text { tokenizer, .. }, _) in &*MODELS {
            let tokens = tokenizer.encode_shielded(&tokenizer.shield(&message)).unwrap();
            prop_assert!(tokens.iter().all(|&token| token >= 4), "a control token in {tokens:?}");
            prop_assert_eq!(&decode(tokenizer, &tokens), &message);
        }
    }

    #[test]
    fn a_damaged_tokenizer_file_is_refused_by_name_or_still_works(
        family in select(&["gemma4", "granite"][..]),
        place: Index,
        insertion in select(&["", "9999999", "99999999999999999999", "\"", "[[[[", "-", "é", "\\u0000"][..]),
        removed in 0..3usize,
    ) {
        let mut bytes = fs::read(fixtures().join(family).join("hf/tokenizer.json")).unwrap();
        let at = place.index(bytes.len() - 3);
        bytes.splice(at..at + removed, insertion.bytes());
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("tokenizer.json"), bytes).unwrap();
        match Tokenizer::from_json(&LocalFolder(folder.path().into()), "tokenizer.json") {
            Ok((tokenizer, _)) => prop_assert!(!tokenizer.encode("the <eos> small finch").unwrap().is_empty()),
            Err(error) => prop_assert!(error.to_string().contains("tokenizer.json"), "{error}"),
        }
    }
}

/// `SISKIN_TEST_VOCABULARY` names the folder that `benchmarks/standin.py vocabulary` wrote.
#[test]
fn gemmas_real_vocabulary_passes_its_vectors_in_under_32_mib() {
    const FILE: &str = "ggml-vocab-gemma-4.gguf";
    let Some(folder) = std::env::var_os("SISKIN_TEST_VOCABULARY") else {
        return skip("SISKIN_TEST_VOCABULARY is not set");
    };
    let folder = LocalFolder(folder.into());
    let [inputs, outputs] = ["inp", "out"]
        .map(|ending| fs::read_to_string(folder.0.join(format!("{FILE}.{ending}"))).unwrap());
    let cases: Vec<_> = inputs.split("\n__ggml_vocab_test__\n").zip(outputs.lines()).collect();
    assert!(cases.len() >= 45);

    let header = gguf::read(&folder, FILE).unwrap();
    let from_gguf = Tokenizer::from_gguf(&header.config, header.vocabulary).unwrap();
    for tokenizer in [from_gguf, Tokenizer::from_json(&folder, "tokenizer.json").unwrap().0] {
        assert!(tokenizer.heap_bytes() < 32 << 20);
        for &(input, ids) in &cases {
            let tokens =
                Vec::from_iter(ids.split_whitespace().map(|id| id.parse::<u32>().unwrap()));
            assert_eq!(tokenizer.encode(input).unwrap(), tokens, "{input:?}");
            assert_eq!(decode(&tokenizer, &tokens), input);
        }
    }
}
