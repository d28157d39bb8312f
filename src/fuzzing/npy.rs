//! `.npy` files.

use fastrand::Rng;

use super::{Target, assert_one_line, assert_whole, edgy, pick};
use crate::api::{Result, npy};

pub const NPY: Target = Target { check, sample };

fn check(file: &[u8]) -> Result<()> {
    let tensor = npy::read(file).inspect_err(assert_one_line)?;
    assert_whole(&tensor);
    // Byte order and memory order move the file's last bytes about, and change none.
    let mut bytes = [&file[file.len() - tensor.data().len()..], tensor.data()].map(<[u8]>::to_vec);
    bytes.iter_mut().for_each(|bytes| bytes.sort_unstable());
    assert_eq!(bytes[0], bytes[1]);
    assert_eq!(npy::write(&tensor).and_then(|file| npy::read(&file)), Ok(tensor));
    Ok(())
}

fn sample(rng: &mut Rng) -> Vec<u8> {
    let (kind, size) =
        pick(rng, &[('b', 1), ('u', 1), ('i', 2), ('u', 4), ('i', 8), ('f', 2), ('f', 4), ('f', 8)]);
    let shape: Vec<_> = (0..rng.u8(..4)).map(|_| edgy(rng)).collect();
    let header = format!(
        "{{'descr': '{}{kind}{size}', 'fortran_order': {}, 'shape': ({}), }}\n",
        if size == 1 { '|' } else { pick(rng, &['<', '>']) },
        pick(rng, &["False", "True"]),
        shape.iter().map(|size| format!("{size}, ")).collect::<String>(),
    );
    let version = rng.u8(1..=3);
    let length = &header.len().to_le_bytes()[..if version == 1 { 2 } else { 4 }];
    let data_bytes = shape.iter().fold(size, |bytes: u64, &size| bytes.saturating_mul(size)).min(512);
    let data: Vec<_> = (0..data_bytes).map(|_| if kind == 'b' { rng.u8(..2) } else { rng.u8(..) }).collect();
    [b"\x93NUMPY", &[version, 0][..], length, header.as_bytes(), &data].concat()
}
