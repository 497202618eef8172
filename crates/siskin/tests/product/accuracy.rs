//! Tiny random models against transformers and mlx-lm, in f32.

use siskin::Device;

use crate::support::{FAMILIES, Reference, fixture, has_gpu, load};

/// With f32 activations only the f16 KV cache rounds, by 2^-11 of each entry.
const EXACT_WORST_ERROR: f32 = 0.02;
/// Activations of 8 bits are off by 0.6% of their size, in each of some twenty products.
const INT8_MEAN_ERROR: f32 = 0.05;

fn check(device: Device) {
    for family in FAMILIES {
        let reference = Reference::of(family);
        for (form, path) in [("hf", "hf"), ("mlx", "mlx"), ("gguf", "model.gguf")] {
            let mut model = load(fixture(family).join(path), device);
            for batch in [None, Some(1)] {
                let score = model.score(&reference.get::<Vec<u32>>("tokens"), batch).unwrap();
                let agreement = reference.compare(form, &score);
                let label = format!("{family} {form}, batch {batch:?}: {agreement:?}");
                println!("{label}");
                if device == Device::Cpu && form != "hf" {
                    assert!(
                        agreement.mean_error < INT8_MEAN_ERROR && agreement.same_top > 0.9,
                        "{label}"
                    );
                } else {
                    assert!(
                        agreement.worst_error < EXACT_WORST_ERROR && agreement.same_top > 0.98,
                        "{label}"
                    );
                }
            }
        }
    }
}

#[test]
fn tiny_models_match_their_references_on_the_cpu() {
    check(Device::Cpu);
}

#[test]
fn tiny_models_match_their_references_on_the_gpu() {
    if has_gpu() {
        check(Device::Gpu);
    }
}
