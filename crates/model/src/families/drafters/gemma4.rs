//! Gemma 4's assistant: a few narrow layers, which attend to the model's own keys and values.

use super::{HIDDEN, hidden_cache};
use crate::binder::{Binder, LayerBinder};
use crate::families::gemma4::{Shape, attention, feed_forward};
use crate::families::{HEAD_SLICE_BYTES, Settings, embedding_name};
use crate::graph::{GraphBuilder, Place, Value, View};
use crate::*;

pub fn add(spec: &mut Spec, settings: &Settings, binder: &mut Binder) -> Result<()> {
    let (wide, hidden_size, depth) = (spec.hidden_size, settings.hidden_size()?, spec.depth());
    if hidden_size > wide {
        return Err(binder.unrecognized("it is wider than the model".into()));
    }
    let (caches, epsilon) = ([hidden_cache(spec)], spec.epsilon);
    let mut record = GraphBuilder::new(None, wide, epsilon).with_caches(&caches);
    let hidden = record.norm(record.residual, spec.head.norm.map(|norm| View::vector(norm, wide)));
    record.store_in(HIDDEN, hidden);

    let mut prologue = binder.graph(wide, epsilon).with_caches(&caches);
    let name = binder.pick(["pre_projection", "nextn.pre_projection"]);
    let matrix = binder.matrix(name, [hidden_size, 2 * wide], Role::Dense)?;
    let hidden = prologue.mean_of_latest(HIDDEN, 1);
    let joined = prologue.join([prologue.residual, hidden]);
    prologue.project_into(joined, &[matrix], Value { place: Place::Residual, width: hidden_size });

    let bind = |(index, (slides, heads))| {
        layer(&mut binder.layer(index, hidden_size), settings, spec, slides, heads)
    };
    let layers = Shape::read(settings)?.layers.into_iter().enumerate().map(bind);
    let mut layers = layers.collect::<Result<Vec<_>>>()?;

    // Its own hidden state takes the place of the model's, for the next drafted token.
    let mut epilogue = binder.graph(hidden_size, epsilon).with_caches(&caches);
    let name = binder.pick(["post_projection", "nextn.post_projection"]);
    let matrix = binder.matrix(name, [wide, hidden_size], Role::Dense)?;
    let norm = binder.norm(&binder.name(["norm", "output_norm"]), hidden_size)?;
    epilogue.norm_in_place(epilogue.residual, norm);
    let hidden = epilogue.project(epilogue.residual, &[matrix]);
    epilogue.store_in(HIDDEN, hidden);
    layers.last_mut().expect("a config has layers").epilogue = Some(epilogue.finish());

    // The small assistants can also search their table by centroids, which only approximates this.
    let table = if binder.has("lm_head") { "lm_head".into() } else { embedding_name(binder) };
    let slices = binder.slices(&table, [spec.vocabulary, hidden_size], HEAD_SLICE_BYTES)?;
    spec.layers.extend(layers);
    spec.drafter = Some(Drafter {
        first_layer: depth,
        hidden_size,
        record: record.finish(),
        prologue: Some(prologue.finish()),
        head: Head { norm: None, slices, scale: 1.0, softcap: None },
        advances: false,
    });
    Ok(())
}

/// It borrows from the model's last layer of its own kind that has keys.
fn layer(
    layer: &mut LayerBinder,
    settings: &Settings,
    model: &Spec,
    slides: bool,
    Heads { query_heads, .. }: Heads,
) -> Result<Layer> {
    let mut lenders = model.layers.iter().enumerate().rev().filter_map(|(index, layer)| {
        let attention = layer.mixer.attention()?;
        (attention.key.is_some() && attention.window.is_some() == slides)
            .then_some((index, attention))
    });
    let lacking =
        || layer.binder.unrecognized("the model lacks a kind of layer that it has".into());
    let (owner, lender) = lenders.next().ok_or_else(lacking)?;
    let heads = Heads { query_heads, ..lender.shape };
    let mixer = attention(layer, heads, KvSource::Borrowed(owner), lender.rope, lender.window)?;
    let key = settings.key(["intermediate_size", "feed_forward_length"]);
    feed_forward(layer, mixer, settings.config.layer_size(key, layer.index)?, None)
}
