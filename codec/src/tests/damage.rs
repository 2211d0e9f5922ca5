use fastrand::Rng;

use super::data::{Kind, mixture};
use super::{encode, seeds};
use crate::{Backend, Codec, DecodeError};

/// Neither the back end, nor what it decoded before, nor what the output held may show in the result.
#[test]
fn damaged_input_gives_the_same_result_everywhere() {
    let mut used = Codec::new();
    let (mut accepted, mut refused) = (0, 0);
    for seed in seeds(100) {
        let mut rng = Rng::with_seed(seed);
        let length = rng.usize(64..10_000);
        let intact = encode(&mut used, &mixture(&mut rng, length));
        for _ in 0..20 {
            let mut packed = intact.clone();
            // The first headers are where one bit changes the most.
            let reach = if rng.bool() { packed.len().min(40) } else { packed.len() };
            for _ in 0..rng.u8(1..4) {
                packed[rng.usize(..reach)] ^= 1 << rng.u8(..8);
            }
            let (mut first, mut second) = (vec![0; length], vec![0xff; length]);
            let result = used.decode(&packed, &mut first);
            assert_eq!(
                Codec::with_backend(Backend::PORTABLE).decode(&packed, &mut second),
                result,
                "seed {seed}"
            );
            assert!(result.is_err() || first == second, "seed {seed}");
            *if result.is_ok() { &mut accepted } else { &mut refused } += 1;
        }
    }
    assert!(accepted > 0 && refused > 0);
}

#[test]
fn input_of_the_wrong_length_is_refused() {
    let mut codec = Codec::new();
    let mut output = Kind::Rows.generate(&mut Rng::with_seed(1), 9_001);
    let mut packed = encode(&mut codec, &output);
    for length in (0..packed.len()).rev().step_by(7) {
        assert_eq!(codec.decode(&packed[..length], &mut output), Err(DecodeError::Truncated), "{length}");
    }
    packed.push(0);
    assert_eq!(codec.decode(&packed, &mut output), Err(DecodeError::TrailingBytes));
}

#[test]
fn a_run_copies_only_from_earlier_cells_and_within_the_chunk() {
    let mut codec = Codec::new();
    let one_cell = encode(&mut codec, &[5; 64]);
    let mut decode = |run: [u16; 3]| {
        let packed = [&[1, 0], run.map(u16::to_le_bytes).as_flattened(), &one_cell[2..]].concat();
        let mut output = [0; 4 * 64];
        codec.decode(&packed, &mut output).map(|()| output)
    };
    assert_eq!(decode([1, 0, 3]), Ok([5; 4 * 64]));
    for run in [[1, 1, 3], [1, 2, 3], [1, 0, 4], [1, 0, 0], [u16::MAX, 0, u16::MAX]] {
        assert_eq!(decode(run), Err(DecodeError::Malformed), "{run:?}");
    }
}
