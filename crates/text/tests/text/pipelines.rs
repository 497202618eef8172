//! Each family's pipeline against `tokenizers`, on small vocabularies.

use serde::Deserialize;
use serde_json::{Value, json};
use siskin_model::gguf::Vocabulary;
use siskin_model::{Checkpoint, LocalFolder, describe};
use siskin_text::{Text, Tokenizer};

use crate::support::{config, decode, fixtures, parse, tokenizer_file, tokenizer_fixture};

fn cases(fixture: &Value, pipeline: &str) -> impl Iterator<Item = (String, Vec<u32>)> {
    let texts = Vec::deserialize(&fixture["texts"]).unwrap();
    texts.into_iter().zip(Vec::deserialize(&fixture["pipelines"][pipeline]["ids"]).unwrap())
}

#[test]
fn every_pipeline_in_a_tokenizer_file_gives_the_ids_of_tokenizers() {
    for alphabet in ["bytes", "characters", "pieces"] {
        let fixture = tokenizer_fixture(alphabet);
        for pipeline in fixture["pipelines"].as_object().unwrap().keys() {
            let (tokenizer, [before, after]) =
                parse(tokenizer_file(alphabet, pipeline).to_string()).unwrap();
            for (text, ids) in cases(&fixture, pipeline) {
                let tokens = [before.clone(), tokenizer.encode(&text).unwrap(), after.clone()];
                assert_eq!(tokens.concat(), ids, "{pipeline}: {text:?}");
            }
        }
    }
}

/// The tables as llama.cpp's converter writes them.
fn converted(file: &Value) -> Vocabulary {
    let mut vocabulary = Vocabulary::default();
    let plain = file["model"]["vocab"].as_object().unwrap().keys().map(|token| (&**token, 1));
    let added = file["added_tokens"].as_array().unwrap().iter().map(|token| {
        (token["content"].as_str().unwrap(), if token["special"] == true { 3 } else { 4 })
    });
    for (token, kind) in plain.chain(added).chain([("[PAD]", 5)]) {
        vocabulary.tokens.push(token.as_bytes());
        vocabulary.kinds.push(kind);
    }
    for pair in Vec::<[String; 2]>::deserialize(&file["model"]["merges"]).unwrap() {
        vocabulary.merges.push(pair.join(" ").as_bytes());
    }
    vocabulary
}

fn from_gguf(model: &str, name: &str, vocabulary: Vocabulary) -> siskin_model::Result<Tokenizer> {
    let config = config(json!({ "tokenizer.ggml.model": model, "tokenizer.ggml.pre": name }));
    Ok(Tokenizer::from_gguf(&config, vocabulary)?.0)
}

#[test]
fn every_pipeline_that_gguf_names_gives_the_ids_of_tokenizers() {
    let fixture = tokenizer_fixture("bytes");
    let names = [
        "gpt-2",
        "smollm",
        "dbrx",
        "llama-bpe",
        "qwen2",
        "qwen35",
        "tekken",
        "gpt-4o",
        "deepseek-v3",
    ];
    let aliases = [("glm4", "llama-bpe"), ("glm5", "llama-bpe"), ("joyai-llm", "deepseek-v3")];
    for (name, pipeline) in names.map(|name| (name, name)).into_iter().chain(aliases) {
        let tokenizer = from_gguf("gpt2", name, converted(&fixture["tokenizer"])).unwrap();
        // GGUF cannot say that a token strips the spaces beside it.
        for (text, ids) in cases(&fixture, pipeline).filter(|(text, _)| !text.contains("<left>")) {
            assert_eq!(tokenizer.encode(&text).unwrap(), ids, "{name}: {text:?}");
        }
        let tokens = ["<s>", "<think>", "[PAD]"].map(|token| tokenizer.id(token).unwrap());
        assert_eq!(decode(&tokenizer, &tokens), "<think>");
    }
}

#[test]
fn word_pieces_in_gguf_give_the_ids_of_tokenizers() {
    let fixture = tokenizer_fixture("pieces");
    for (pipeline, lowercases) in [("uncased", Value::Null), ("cased", false.into())] {
        let mut vocabulary = Vocabulary::default();
        for (token, id) in fixture["tokenizer"]["model"]["vocab"].as_object().unwrap() {
            let (token, kind) = match token.strip_prefix("##") {
                _ if id.as_u64() < Some(5) => (token.clone(), 3),
                Some(piece) => (piece.into(), 1),
                None => (format!("\u{2581}{token}"), 1),
            };
            vocabulary.tokens.push(token.as_bytes());
            vocabulary.kinds.push(kind);
        }
        let settings = json!({
            "tokenizer.ggml.model": "bert",
            "tokenizer.ggml.unknown_token_id": 1,
            "tokenizer.ggml.normalizer.lowercase": lowercases,
        });
        let text = with_vocabulary(settings, Some(vocabulary));
        // The mark of a word's beginning cannot be told from that character in a text.
        for (words, ids) in cases(&fixture, pipeline).filter(|it| !it.0.contains('\u{2581}')) {
            let [before, after] = text.frame.clone();
            let tokens = [before, text.tokenizer.encode(&words).unwrap(), after];
            assert_eq!(tokens.concat(), ids, "{pipeline}: {words:?}");
        }
        let tokens = text.tokenizer.encode("a siskin").unwrap();
        assert_eq!(decode(&text.tokenizer, &tokens), " a siskin");
    }
}

#[test]
fn gguf_says_whether_a_text_to_embed_ends_with_the_end_token() {
    for (adds_end, after) in [(true, &[7][..]), (false, &[])] {
        let settings = json!({
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": "qwen2",
            "tokenizer.ggml.eos_token_id": 7,
            "tokenizer.ggml.add_eos_token": adds_end,
        });
        assert_eq!(with_vocabulary(settings, None).frame, [&[], after]);
    }
}

/// A tiny model's text, with other settings and maybe another vocabulary.
fn with_vocabulary(settings: Value, vocabulary: Option<Vocabulary>) -> Text {
    let folder = LocalFolder(fixtures().join("granite"));
    let mut checkpoint = Checkpoint::read(&folder, Some("model.gguf")).unwrap();
    let spec = describe(&checkpoint).unwrap().0;
    (checkpoint.config, checkpoint.vocabulary) =
        (config(settings), vocabulary.or(checkpoint.vocabulary));
    Text::load(&folder, checkpoint, &spec).unwrap()
}

#[test]
fn the_memory_that_is_planned_covers_what_patterns_cache_on_many_scripts() {
    let characters = (0..0x2_0000).step_by(3).filter_map(char::from_u32);
    let text = String::from_iter(characters.map(|character| format!(" A{character}{character}")));
    for name in ["smollm", "qwen35", "tekken", "gpt-4o", "deepseek-v3"] {
        let (vocabulary, mut kept) = (converted(&tokenizer_file("bytes", name)), None);
        let memory = allocation_counter::measure(|| {
            kept.insert(from_gguf("gpt2", name, vocabulary).unwrap()).encode(&text).unwrap();
        });
        assert!(memory.bytes_current < kept.unwrap().heap_bytes() as i64, "{name}: {memory:?}");
    }
}

#[test]
fn scores_choose_the_merges_and_never_make_a_control_token() {
    let mut vocabulary = Vocabulary::default();
    let letters = ["\u{2581}", "a", "b", "c", "<", ">"].map(|letter| (letter, 0.0, 1));
    let joined = [("ab", -2.0, 1), ("bc", -1.0, 1), ("ca", 3.0, 1), ("aa", 0.0, 1), ("<a", 0.0, 1)];
    for (token, score, kind) in letters.into_iter().chain(joined).chain([("<a>", 0.0, 3)]) {
        vocabulary.tokens.push(token.as_bytes());
        vocabulary.scores.push(score);
        vocabulary.kinds.push(kind);
    }
    let tokenizer = from_gguf("llama", "default", vocabulary).unwrap();
    let spell = |text| {
        let tokens = tokenizer.encode_escaped(&tokenizer.escape(text)).unwrap();
        Vec::from_iter(tokens[1..].iter().map(|&id| tokenizer.spelling(id).unwrap())).join(" ")
    };
    assert_eq!(["abc", "bca", "aaa", "<a>"].map(spell), ["a bc", "b ca", "aa a", "<a >"]);
}

#[test]
fn the_tokens_around_a_text_are_found_in_a_sequence_of_post_processors() {
    let mut file = tokenizer_file("bytes", "llama-bpe");
    assert!(parse(file.to_string()).unwrap().1.concat().is_empty());
    let special = |token: &str| json!({ "SpecialToken": { "id": token } });
    let single = json!([special("<s>"), { "Sequence": { "id": "A" } }, special("<think>")]);
    let steps =
        json!([{ "type": "ByteLevel" }, { "type": "TemplateProcessing", "single": single }]);
    file["post_processor"] = json!({ "type": "Sequence", "processors": steps });
    let (tokenizer, frame) = parse(file.to_string()).unwrap();
    assert_eq!(frame, ["<s>", "<think>"].map(|token| [tokenizer.id(token).unwrap()]));
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    for (place, value, name) in [
        ("/model", json!({ "type": "Unigram", "vocab": [["a", -1.0]] }), "Unigram"),
        ("/model", json!({ "max_input_chars_per_word": 100 }), "unknown words"),
        ("/model/end_of_word_suffix", json!("</w>"), "</w>"),
        ("/normalizer", json!({ "type": "NFKC" }), "NFKC"),
        ("/normalizer", json!({ "type": "Prepend", "prepend": "\u{2581}" }), "alphabet"),
        ("/pre_tokenizer", json!({ "type": "Whitespace" }), "Whitespace"),
        ("/pre_tokenizer", json!({ "type": "Metaspace", "replacement": "_" }), "Metaspace"),
        ("/pre_tokenizer/pretokenizers/0/behavior", json!("Removed"), "Removed"),
        ("/added_tokens/0/single_word", json!(true), "single_word"),
    ] {
        let mut file = tokenizer_file("bytes", "qwen2");
        *file.pointer_mut(place).unwrap() = value;
        let error = parse(file.to_string()).err().unwrap().to_string();
        assert!(error.contains(name) && error.contains("not supported"), "{error}");
    }
    let file = tokenizer_file("bytes", "qwen2");
    for (model, pre, name) in
        [("t5", "default", "`t5`"), ("gpt2", "falcon", "`falcon`"), ("llama", "default", "scores")]
    {
        let error = from_gguf(model, pre, converted(&file)).err().unwrap().to_string();
        assert!(error.contains(name), "{error}");
    }
}
