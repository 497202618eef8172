//! The products of every format against scalar arithmetic in f64.

use std::sync::Arc;

use siskin_engine::Phase;
use siskin_model::Matrix;
use siskin_model::testing::{formats, is_close, noise, random_planes, skip};
use siskin_pager::{Access, Extent, Pool, Readers};

use crate::device::{Adapter, Device};
use crate::products::{Inputs, Product};
use crate::recorder::Recorder;
use crate::scratch::Scratch;
use crate::slot::DeviceSlot;

/// Loads planes as the pager does, from a file in which they are misaligned.
fn upload(device: &Arc<Device>, planes: &[Vec<u8>; 3]) -> Pool<DeviceSlot> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, [&[0], &planes.concat()[..]].concat()).unwrap();
    let start = |plane: usize| 1 + planes[..plane].iter().map(Vec::len).sum::<usize>() as u64;
    let unit = [0, 1, 2].map(|plane| Extent {
        file: 0,
        offset: start(plane),
        length: planes[plane].len(),
    });
    let slots =
        DeviceSlot::allocate(device, &[16, DeviceSlot::bytes(&unit)], 2).unwrap().split_off(1);
    let mut pool = Pool::new(
        Readers::start(
            &[file.path().into()],
            vec![unit.into()],
            Access::Direct,
            Default::default(),
        )
        .unwrap(),
        slots,
    );
    pool.fill([0]).unwrap();
    pool
}

#[test]
fn products_match_the_scalar_decoders() {
    let Some(adapter) = Adapter::best() else { return skip("there is no Vulkan or Metal adapter") };
    let device = Arc::new(Device::open(adapter).unwrap());
    let at = Scratch {
        results: 1 << 17,
        result_floats: 1 << 12,
        table_words: 256,
        floats: 1 << 18,
        ..Default::default()
    };
    let mut recorder = Recorder::new(device.clone(), at, &[]).unwrap();
    let operand = noise(1, 1 << 17);
    recorder.write(0, &operand);
    let inputs = Vec::from_iter((0..35).rev());

    let mut failures = Vec::new();
    for (format, (rows, columns)) in formats()
        .into_iter()
        .flat_map(|it| [(67, 704), (3, 2112), (5, 24), (9, 768)].map(|shape| (it, shape)))
    {
        if columns % format.block() != 0 {
            continue;
        }
        let matrix = Matrix { format, rows, columns, first_piece: 0, bias: None };
        let planes = random_planes(&matrix, 0);
        let pool = upload(&device, &planes);
        for phase in [Phase::Prefill, Phase::Decode] {
            let product = Product::new(
                matrix,
                pool.resident(0).unwrap(),
                Inputs::List(&inputs),
                recorder.at.results,
            );
            recorder.multiply(phase, 0, [product]);
            let results = recorder.read_results(inputs.len() * rows).unwrap();
            let mut weights = vec![0.0; columns];
            let wrong = results.iter().enumerate().filter(|&(at, &result)| {
                format.decode_row(planes.each_ref().map(Vec::as_slice), at % rows, &mut weights);
                !is_close(result, &weights, &operand[inputs[at / rows] as usize * columns..])
            });
            failures.extend(wrong.map(|(at, _)| (phase, matrix, at)).next());
        }
    }
    assert!(failures.is_empty(), "{failures:?}");
}
