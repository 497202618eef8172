//! A small model that guesses the next tokens from the large one's last hidden state.

use std::ops::Range;

use crate::{Graph, Head, Layer, Spec, UnitId};

/// Its layers follow the model's in [`Spec::layers`], and it takes the model's embedding. All its
/// graphs have the caches of `record`.
#[derive(Clone, Debug)]
pub struct Drafter {
    pub first_layer: usize,
    /// No more than the model's.
    pub hidden_size: usize,
    /// Ends every step of the model, and stores what a draft will need. It leaves the residual alone.
    pub record: Graph,
    pub prologue: Option<Graph>,
    pub head: Head,
    /// Whether each drafted token has a position, and keys and values, of its own. If not, every one
    /// stands at the model's last position, and is turned by the ropes as the next would be.
    pub advances: bool,
}

/// What one forward pass runs after the embedding: the model's part of a spec, or its drafter's.
#[derive(Clone)]
pub struct Pass<'a> {
    pub hidden_size: usize,
    pub prologue: Option<&'a Graph>,
    pub layers: Range<usize>,
    pub epilogue: Option<&'a Graph>,
    pub head: &'a Head,
}

impl Spec {
    /// The layers of the model itself.
    pub fn depth(&self) -> usize {
        self.drafter.as_ref().map_or(self.layers.len(), |drafter| drafter.first_layer)
    }

    pub fn model_pass(&self) -> Pass<'_> {
        Pass {
            hidden_size: self.hidden_size,
            prologue: self.prologue.as_ref(),
            layers: 0..self.depth(),
            epilogue: self.drafter.as_ref().map(|drafter| &drafter.record),
            head: &self.head,
        }
    }

    pub fn draft_pass(&self) -> Option<Pass<'_>> {
        self.drafter.as_ref().map(|drafter| Pass {
            hidden_size: drafter.hidden_size,
            prologue: drafter.prologue.as_ref(),
            layers: drafter.first_layer..self.layers.len(),
            epilogue: None,
            head: &drafter.head,
        })
    }

    /// The units that a pass uses from a layer on, in order, but for its routers and its head.
    pub fn units_from(&self, pass: &Pass, layer: usize) -> impl Iterator<Item = UnitId> + use<'_> {
        let epilogue = pass.epilogue.or(self.encoder.as_ref().map(|it| &it.epilogue));
        let epilogue = epilogue.and_then(|graph| graph.unit);
        self.layers[layer..pass.layers.end].iter().flat_map(Layer::units).chain(epilogue)
    }
}
