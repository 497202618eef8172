//! Turns the operations of a [`Graph`] into dispatches.

use std::ops::Range;

use bytemuck::Zeroable;
use siskin_engine::{Batch, Result};
use siskin_model::graph::{Attend, Function, Op, Place, Pooling, Select, Source, Value, View};
use siskin_model::{CacheLayout, Graph, Spec};

use crate::kv::KvPool;
use crate::matmul::{Inputs, Matmul};
use crate::mixer::MixerInput;
use crate::params::*;
use crate::recorder::Recorder;
use crate::scratch::STRIP;
use crate::slot::GpuSlot;
use crate::watchdog::graph_row_work;
use crate::{Buffer, Kernel};

pub struct GraphRun<'a> {
    pub spec: &'a Spec,
    pub graph: &'a Graph,
    pub first_cache: usize,
    pub slot: Option<&'a GpuSlot>,
    pub batch: &'a Batch,
    pub kv: &'a KvPool,
}

impl MapParams {
    /// For one row of adjacent floats.
    pub(crate) fn copy(from: Offset, to: Offset, floats: usize) -> Self {
        let view =
            |start| ViewParams { start, row_stride: 1, lane_stride: 1, ..Zeroable::zeroed() };
        Self {
            first: view(from),
            second: view(Offset::NONE),
            addend: view(Offset::NONE),
            output: view(to),
            groups: 1,
            lanes: floats as u32,
            kind: Function::Identity as u32,
            scale: 1.0,
            gain: 1.0,
            terms: 1,
        }
    }
}

impl GraphRun<'_> {
    pub fn run(&self, recorder: &mut Recorder) -> Result<()> {
        let row_work = graph_row_work(self.graph, self.batch.last_position(), self.batch.phase);
        let has_delta = self.graph.ops.iter().any(|op| matches!(op, Op::Delta { .. }));
        for rows in recorder.mixer_ubatches(self.batch, has_delta, row_work, STRIP) {
            recorder.begin_work(row_work * rows.len() as u64, self.slot.as_slice())?;
            let mut ubatch = Ubatch { run: self, recorder, rows };
            self.graph.ops.iter().for_each(|op| ubatch.op(op));
        }
        recorder.end_call(self.slot.as_slice())
    }
}

struct Ubatch<'a> {
    run: &'a GraphRun<'a>,
    recorder: &'a mut Recorder,
    rows: Range<usize>,
}

impl<'a> Ubatch<'a> {
    fn op(&mut self, op: &Op) {
        let (spec, rows) = (self.run.spec, self.rows.len());
        let (kernel, across) = match *op {
            Op::Matmul { from, groups, ref parts, to } => {
                let (slot, output) = (self.slot(), self.start(to));
                let matmuls = parts.iter().map(|part| {
                    Matmul::new(
                        part.matrix,
                        slot,
                        Inputs::Range(part.group..part.group + rows),
                        output + part.start,
                    )
                    .with_step(groups)
                    .with_stride(to.width)
                });
                let operand =
                    self.recorder.plain(self.start(from), from.width / groups, rows * groups);
                return self.recorder.matmul(operand, matmuls);
            }
            Op::Map { sum, to } => {
                let params = MapParams {
                    first: self.view(sum.first),
                    second: self.view(sum.second),
                    addend: self.view(sum.addend),
                    output: self.view(to),
                    groups: to.groups as u32,
                    lanes: to.lanes as u32,
                    kind: sum.function as u32,
                    scale: sum.scale,
                    gain: sum.gain,
                    terms: sum.terms as u32,
                };
                (Kernel::Map(params), to.floats())
            }
            Op::Norm { from, weights, epsilon, centred, to } => {
                let [input, weights, output] =
                    [Some(from), weights, Some(to)].map(|view| self.view(view));
                let (lanes, centred) = (to.lanes as u32, centred.into());
                (
                    Kernel::Norm(NormParams { input, weights, output, lanes, epsilon, centred }),
                    to.groups,
                )
            }
            Op::Rotate { heads, rope } => {
                let pairs = spec.ropes[rope].pairs();
                let params = RotateParams {
                    heads: self.view(heads),
                    groups: heads.groups as u32,
                    rotations: self.recorder.scratch.rotations[rope] + self.rows.start * pairs * 2,
                    pairs: pairs as u32,
                    distance: spec.ropes[rope].distance() as u32,
                };
                (Kernel::Rotate(params), heads.groups * pairs)
            }
            Op::Store { from, cache } => (
                Kernel::Store(StoreParams { input: self.view(from), cache: self.cache(cache) }),
                from.lanes / 2,
            ),
            Op::Pool(pool) => {
                let (weights, gated) = match pool.pooling {
                    Pooling::Mean => (None, 0),
                    Pooling::Convolution(weights) => (Some(weights), 0),
                    Pooling::Gated(biases) => (Some(biases), 1),
                };
                let params = PoolParams {
                    cache: self.cache(pool.cache),
                    taps: pool.taps as u32,
                    dilation: pool.dilation as u32,
                    period: pool.period as u32,
                    weights: self.recorder.vector(weights),
                    gated,
                    output: self.start(pool.to),
                    lanes: pool.to.width as u32,
                };
                (Kernel::Pool(params), pool.to.width)
            }
            Op::Select(ref select) => return self.select(select),
            Op::Attend(ref attend) => (Kernel::Attend(self.attend(attend)), attend.queries.groups),
            Op::Delta { ref net, cache, from, to } => {
                let GraphRun { batch, kv, first_cache, .. } = *self.run;
                let plain = OperandParams::plain(self.start(from), from.width);
                let (input, slot, output) = (
                    self.recorder.norm_rows(spec, plain, net.norm, rows),
                    self.slot(),
                    self.start(to),
                );
                let mixer = MixerInput { spec, cache: first_cache + cache, slot, input, batch, kv };
                mixer.delta(net, self.recorder, self.rows.clone());
                return mixer.output(net.output, self.recorder, rows, output);
            }
            Op::Connect(connect) => {
                let params = ConnectParams {
                    logits: self.start(connect.logits),
                    width: connect.logits.width as u32,
                    rows: rows as u32,
                    streams: connect.streams as u32,
                    scales: self.recorder.vector(connect.scales),
                    biases: self.recorder.vector(connect.biases),
                    iterations: connect.iterations as u32,
                    epsilon: connect.epsilon,
                };
                return self.recorder.dispatch(Kernel::Connect(params), None, [rows, 1, 1]);
            }
        };
        self.recorder.dispatch(kernel, self.buffer(), [across, rows, 1]);
    }

    /// Takes as many rows at a time as the scratch has scores for.
    fn select(&mut self, select: &Select) {
        let entries =
            self.run.graph.caches[select.cache].visible(self.run.batch.last_position()).end;
        // A power of two, so that the dispatches recur from token to token.
        let stride = entries.max(select.count).next_power_of_two();
        let params = SelectParams {
            queries: self.view(select.queries),
            weights: self.view(select.weights),
            cache: self.cache(select.cache),
            heads: select.queries.groups as u32,
            scores: self.recorder.scratch.scores,
            stride: stride as u32,
            first_row: 0,
            count: select.count as u32,
            block: select.block as u32,
            output: self.view(View::from(select.to)),
        };
        let most_rows = (self.recorder.scratch.score_floats / stride).max(1);
        for first in (0..self.rows.len()).step_by(most_rows) {
            let (params, rows) = (
                SelectParams { first_row: first as u32, ..params },
                most_rows.min(self.rows.len() - first),
            );
            if entries > select.count {
                self.recorder.dispatch(Kernel::Score(params), self.buffer(), [stride, rows, 1]);
            }
            self.recorder.dispatch(Kernel::Select(params), None, [rows, 1, 1]);
        }
    }

    fn attend(&mut self, attend: &Attend) -> AttendParams {
        let Attend { queries, entry, scale, sinks, to, .. } = *attend;
        let [first, second] = [0, 1].map(|at| match attend.sources.get(at) {
            Some(&Source { cache, selection }) => SourceParams {
                cache: self.cache(cache),
                selection: selection.map_or(Offset::NONE, |value| self.start(value)),
                width: selection.map_or(0, |value| value.width as u32),
            },
            None => SourceParams {
                cache: CacheParams { rows: Offset::NONE, ..Zeroable::zeroed() },
                ..Zeroable::zeroed()
            },
        });
        AttendParams {
            queries: self.view(queries),
            first,
            second,
            heads: queries.groups as u32,
            group: (queries.groups / entry.kv_heads) as u32,
            key_size: queries.lanes as u32,
            value_start: entry.value_start as u32,
            value_size: entry.value_size as u32,
            scale,
            sinks: self.recorder.vector(sinks),
            output: self.start(to),
        }
    }

    fn start(&self, value: Value) -> Offset {
        self.recorder.value(value, self.rows.start)
    }

    fn view(&self, view: impl Into<Option<View>>) -> ViewParams {
        let Some(view) = view.into() else {
            return ViewParams { start: Offset::NONE, ..Zeroable::zeroed() };
        };
        let [group_stride, lane_stride] = view.strides().map(|stride| stride as u32);
        ViewParams {
            start: self.start(view.value) + view.start,
            row_stride: if let Place::Vector(_) = view.value.place {
                0
            } else {
                view.value.width as u32
            },
            group_stride,
            lane_stride,
            term_stride: view.step as u32,
        }
    }

    fn cache(&mut self, cache: usize) -> CacheParams {
        let GraphRun { graph, batch, kv, first_cache, .. } = *self.run;
        let CacheLayout::Rows { width, window, period } = graph.caches[cache] else {
            unreachable!("only a delta net has another kind")
        };
        let rows =
            self.rows.clone().map(|row| batch.locate(row)).map(|(sequence, position)| CacheRow {
                position: position as u32,
                tiles: kv.tile_table(sequence, first_cache + cache),
            });
        CacheParams {
            rows: self.recorder.table(&Vec::from_iter(rows)),
            width: width as u32,
            ring_tiles: kv.ring_tiles(first_cache + cache) as u32,
            period: period as u32,
            window: window.unwrap_or(0) as u32,
        }
    }

    /// The one that has all the graph's caches.
    fn buffer(&self) -> Option<Buffer> {
        (!self.run.graph.caches.is_empty()).then(|| self.run.kv.buffer(self.run.first_cache))
    }

    fn slot(&self) -> &'a GpuSlot {
        self.run.slot.expect("a graph with matrices has a unit")
    }
}
