//! Vision encoders and embedding models, from their sources to `run`.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::hub::with_hub;
use crate::installs::{NAME, PULL, edit_bytes};
use crate::support::{Siskin, copy_of, edit_json, fixture, read_json, temporary, text};

const CIRCLE: &str = "vision/circle.png";
const SHORT: [&str; 4] = ["--device=cpu", "--max-tokens=12", "--temperature=0", "--context=1024"];

fn answer(siskin: &Siskin, model: &str, more: &[&str]) -> String {
    siskin.succeeds(&[&["run", model, "What is this?"], &SHORT[..], more].concat())
}

fn look(siskin: &Siskin, model: &str) -> String {
    answer(siskin, model, &["--image", CIRCLE])
}

fn plan(siskin: &Siskin, model: &str, more: &[&str]) -> Value {
    siskin.json(&[&["plan", model, "--device=cpu", "--json"], more].concat())
}

fn put(from: &str, to: impl AsRef<Path>) {
    fs::create_dir_all(to.as_ref().parent().unwrap()).unwrap();
    fs::copy(fixture(from), to).unwrap();
}

#[test]
fn an_install_gains_its_encoder_from_its_own_repository_and_keeps_its_weights() {
    for form in ["gemma4/hf", "gemma4/gguf", "qwen35/hf", "qwen35/gguf"] {
        let source = fixture(&format!("vision/{form}"));
        let (siskin, hub) = with_hub(&source);
        siskin.succeeds(&[PULL, &["--quantize=none"]].concat());
        let command = format!("`siskin pull {NAME} --vision`");
        siskin.refuses(&["run", NAME, "Hi", "--image", CIRCLE], &[&command]);
        assert_eq!(plan(&siskin, NAME, &[])["vision"], "not_installed", "{form}");

        let folder = siskin.installed(NAME);
        let modified = || folder.join("weights.bin").metadata().unwrap().modified().unwrap();
        let installed = modified();
        // The encoder must be that of the commit that the model came from.
        hub.state().commits.push(fixture("granite/hf"));
        siskin.succeeds(&["pull", NAME, "--vision"]);
        assert_eq!(modified(), installed);
        let (own, part) = (siskin.manifest(NAME), read_json(folder.join("vision/siskin.json")));
        let names = part["tensors"].as_object().unwrap();
        assert!(names.keys().all(|name| own["tensors"].get(name).is_none()), "{form}");
        assert_eq!(part["quantized_bits"], Value::Null);
        assert!(siskin.succeeds(&["list"]).contains("owner/model + vision"));
        assert_eq!(plan(&siskin, NAME, &[])["vision"], "not_loaded");
        assert_eq!(plan(&siskin, NAME, &["--vision"])["vision"], "loaded");
        assert_eq!(look(&siskin, NAME), look(&siskin, text(&source)), "{form}");
    }
}

#[test]
fn a_damaged_encoder_is_named_and_repaired_and_text_does_without_it() {
    let siskin = Siskin::new();
    siskin.succeeds(&["pull", "vision/qwen35/hf", "--name=tiny", "--vision", "--quantize=4"]);
    let (folder, expected) = (siskin.installed("tiny"), look(&siskin, "tiny"));
    assert_eq!(read_json(folder.join("vision/siskin.json"))["quantized_bits"], Value::Null);
    edit_bytes(folder.join("vision/weights.bin"), |bytes| bytes.fill(0));

    let outcome = siskin.run_with_input(&["verify", "tiny"], b"");
    assert!(outcome.code == Some(1) && outcome.stdout.starts_with("vision: "), "{outcome:?}");
    siskin
        .refuses(&["run", "tiny", "Hi", "--device=cpu", "--image", CIRCLE], &["vision", "damaged"]);
    assert_ne!(answer(&siskin, "tiny", &[]), expected);
    siskin.succeeds(&["pull", "tiny"]);
    assert_eq!(look(&siskin, "tiny"), expected);
    siskin.succeeds(&["rm", "tiny"]);
    assert!(!folder.exists());
}

#[test]
fn an_encoder_can_come_from_elsewhere_but_must_suit_the_model() {
    let (siskin, lone) = (Siskin::new(), temporary());
    put("vision/qwen35/gguf/model.gguf", lone.path().join("tiny.gguf"));
    siskin.refuses(&["run", text(lone.path()), "Hi", "--image", CIRCLE], &["mmproj"]);
    siskin.succeeds(&["pull", text(&lone.path().join("tiny.gguf")), "--quantize=none"]);
    siskin.refuses(&["pull", "tiny", "--vision"], &["no vision encoder", "--vision=SOURCE"]);
    siskin.refuses(&["pull", "tiny", "--vision=vision/gemma4/gguf/mmproj.gguf"], &["gemma4v"]);
    siskin.succeeds(&["pull", "tiny", "--vision=vision/qwen35/gguf/mmproj.gguf"]);
    assert_eq!(look(&siskin, "tiny"), look(&siskin, "vision/qwen35/gguf"));

    siskin.refuses(&["pull", "granite/hf", "--name=blind", "--vision"], &["cannot take images"]);
    siskin.refuses(&["run", "blind", "Hi", "--image", CIRCLE], &["blind cannot take images"]);
}

#[test]
fn a_projector_is_found_above_a_types_folder_and_in_ollamas_manifest() {
    let siskin = Siskin::new();
    let (home, expected) = (siskin.home.path(), look(&siskin, "vision/qwen35/gguf/model.gguf"));
    for (file, places) in [
        ("model.gguf", ["repository/F16/tiny-F16.gguf", "ollama/blobs/sha256-aa"]),
        ("mmproj.gguf", ["repository/mmproj-F16.gguf", "ollama/blobs/sha256-bb"]),
    ] {
        places.iter().for_each(|to| put(&format!("vision/qwen35/gguf/{file}"), home.join(to)));
    }
    let layers = [("model", "aa"), ("projector", "bb")].map(|(kind, digest)| {
        json!({ "mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": format!("sha256:{digest}") })
    });
    let manifests = home.join("ollama/manifests/registry.ollama.ai/library/tiny");
    fs::create_dir_all(&manifests).unwrap();
    fs::write(manifests.join("latest"), json!({ "layers": layers }).to_string()).unwrap();

    for model in ["tiny:latest", text(&home.join("repository/F16/tiny-F16.gguf"))] {
        assert_eq!(look(&siskin, model), expected, "{model}");
    }
    let blob = home.join("ollama/blobs/sha256-aa");
    siskin.succeeds(&["pull", text(&blob), "--name=own", "--quantize=none", "--vision"]);
    assert_eq!(look(&siskin, "own"), expected);
}

#[test]
fn run_takes_images_from_files_and_from_messages_and_names_a_bad_one() {
    let (siskin, model) = (Siskin::new(), "vision/qwen35/hf");
    let prompt_tokens = |more: &[&str]| {
        let outcome =
            siskin.run_with_input(&[&["run", model, "Hi"], &SHORT[..], more].concat(), b"");
        outcome
            .stderr
            .split_once("[prompt ")
            .unwrap()
            .1
            .split(' ')
            .next()
            .unwrap()
            .parse::<usize>()
            .unwrap()
    };
    let one = ["--image", CIRCLE];
    let [none, usual, twice] = [0, 1, 2].map(|count| prompt_tokens(&one.repeat(count)));
    assert!(usual > none && twice - usual == usual - none, "{none} {usual} {twice}");
    let small = prompt_tokens(&["--image", CIRCLE, "--image-tokens=16"]);
    assert!(small < usual);
    fs::write(siskin.home.path().join("config.toml"), "image_tokens = 16").unwrap();
    assert_eq!(prompt_tokens(&one), small);
    siskin.refuses(&["run", model, "Hi", "--image", CIRCLE, "--image-tokens=3"], &["from 16"]);

    let data = base64::Engine::encode(
        &base64::prelude::BASE64_STANDARD,
        fs::read(fixture(CIRCLE)).unwrap(),
    );
    let file = siskin.home.path().join("messages.json");
    let write = |url: String| {
        let parts = json!([{ "image_url": { "url": url } }, { "text": "What is this?" }]);
        fs::write(&file, json!([{ "role": "user", "content": parts }]).to_string()).unwrap();
    };
    let from_file = [&["run", model, "--messages", text(&file)], &SHORT[..]].concat();
    write(format!("data:image/png;base64,{data}"));
    assert_eq!(siskin.succeeds(&from_file), look(&siskin, model));
    write(CIRCLE.into());
    siskin.refuses(&from_file, &["image 1", "data:"]);

    let damaged = siskin.home.path().join("torn.png");
    put(CIRCLE, &damaged);
    edit_bytes(&damaged, |bytes| bytes[100..200].fill(0xff));
    for (file, words) in [
        (text(&damaged), ["torn.png", "damaged"]),
        ("prose.txt", ["prose.txt", "PNG, JPEG"]),
        ("absent.png", ["absent.png", "cannot read"]),
    ] {
        siskin.refuses(&["run", model, "Hi", "--device=cpu", "--image", file], &words);
    }
    siskin.refuses(&["run", model, "--image", CIRCLE], &["--image needs a message"]);
}

#[test]
fn an_embedding_model_keeps_its_floats_and_its_pooling_and_is_not_run() {
    for family in ["bert", "qwen3"] {
        let source = fixture(&format!("embeddings/{family}/hf"));
        let (siskin, _hub) = with_hub(&source);
        let outcome = siskin.run_with_input(PULL, b"");
        assert!(outcome.stderr.contains("Try: siskin serve"), "{outcome:?}");
        let (folder, pooling) = (siskin.installed(NAME), "1_Pooling/config.json");
        fs::remove_dir_all(folder.join("1_Pooling")).unwrap();
        assert_eq!(siskin.run_with_input(&["verify", NAME], b"").stdout.trim(), pooling);
        siskin.succeeds(PULL);

        let [installed, in_place] = [&folder, &source].map(|path| {
            let mut options = siskin::LoadOptions::default();
            (options.device, options.memory) = (siskin::Device::Cpu, Some(3 << 30));
            let mut model = siskin::Model::load(path, &options).unwrap();
            model.embed(&["A siskin is a finch."], &Default::default()).unwrap()
        });
        assert_eq!(installed, in_place);
        siskin.refuses(&["run", NAME, "Hi"], &["makes embeddings", "/v1/embeddings"]);

        fs::write(siskin.home.path().join("config.toml"), "context = 100000").unwrap();
        let lowered = plan(&siskin, NAME, &[]);
        assert_eq!(lowered["context"], lowered["max_context"]);
        siskin.refuses(&["plan", NAME, "--context=100000"], &["context"]);
    }
    Siskin::new().refuses(&["run", "nomic-embed-text", "Hi"], &["makes embeddings"]);
}

#[test]
fn a_processors_template_is_kept_and_an_install_without_it_can_still_be_repaired() {
    let (siskin, source) = (Siskin::new(), copy_of("llama/hf"));
    let pull = |name| siskin.succeeds(&["pull", text(source.path()), "--name", name]);
    pull("older");
    let expected = answer(&siskin, "older", &[]);
    let template = fs::read_to_string(source.path().join("chat_template.jinja")).unwrap();
    let settings = source.path().join("chat_template.json");
    fs::write(&settings, "{}").unwrap();
    edit_json(&settings, |json| json["chat_template"] = template.into());
    edit_bytes(siskin.installed("older").join("weights.bin"), |bytes| bytes[0] ^= 1);
    pull("older");

    fs::remove_file(source.path().join("chat_template.jinja")).unwrap();
    pull("newer");
    assert_eq!(answer(&siskin, "newer", &[]), expected);
}
