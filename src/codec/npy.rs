//! Reads NumPy's `.npy` files of numbers, and its type codes. Nothing is ever unpickled.

use bytes::Bytes;

use super::{budget::Charge, too_many};
use crate::base::{
    error::{Result, bail, error, quote},
    request::MOST_DIMENSIONS,
    tensor::{Buffer, DType, Data, Shape, Tensor, check_size},
};

pub const MAGIC: &[u8] = b"\x93NUMPY";
/// A type code may start with one of these marks of byte order.
pub const BYTE_ORDERS: [char; 4] = ['<', '>', '|', '='];
const LONGEST_HEADER: usize = 65535;

/// NumPy's code for each type, without the byte order.
const TYPES: [(DType, &str); 14] = [
    (DType::Bool, "b1"),
    (DType::U8, "u1"),
    (DType::I8, "i1"),
    (DType::U16, "u2"),
    (DType::I16, "i2"),
    (DType::U32, "u4"),
    (DType::I32, "i4"),
    (DType::U64, "u8"),
    (DType::I64, "i8"),
    (DType::F16, "f2"),
    (DType::F32, "f4"),
    (DType::F64, "f8"),
    (DType::Complex64, "c8"),
    (DType::Complex128, "c16"),
];

/// The type and byte order of an array's elements.
#[derive(Clone, Copy)]
pub struct Element {
    pub dtype: DType,
    pub is_big_endian: bool,
}

impl Element {
    /// Parses a type code such as `<f4`.
    pub fn of(code: &str) -> Option<Self> {
        let &(dtype, _) = TYPES.iter().find(|entry| entry.1 == code.trim_start_matches(BYTE_ORDERS))?;
        Some(Self { dtype, is_big_endian: code.starts_with('>') })
    }

    /// Makes a tensor of row-major `data`. It is a view of the data, unless that is big-endian.
    pub fn tensor(self, shape: Shape, mut data: Bytes, charge: &mut Charge) -> Result<Tensor> {
        if self.is_big_endian {
            charge.add(data.len())?;
            let mut out = Buffer::with_capacity(data.len());
            out.extend_from_slice(&data);
            let parts = if matches!(self.dtype, DType::Complex64 | DType::Complex128) { 2 } else { 1 };
            out.chunks_exact_mut(self.dtype.size() / parts).for_each(<[u8]>::reverse);
            data = out.freeze();
        }
        Tensor::new(self.dtype, shape, Data::Dense(data))
    }
}

/// Reads a file. The tensor is a view of it, unless it is big-endian or in Fortran's order.
pub fn read(file: &Bytes, charge: &mut Charge) -> Result<Tensor> {
    let damaged = || error!(Malformed, "the .npy header is damaged or cut short; write the file with numpy.save");
    let (header, data) = split(file).ok_or_else(damaged)?;
    let (descr, is_fortran, shape) = describe(header).ok_or_else(damaged)?;
    let Some(element) = Element::of(descr) else {
        let is_pickled = descr.trim_start_matches(BYTE_ORDERS).starts_with('O');
        let held = if is_pickled { "pickled objects".into() } else { format!("the type {}", quote(descr)) };
        bail!(InvalidInput, "the .npy file holds {held}; save an array of plain numbers or booleans");
    };
    if shape.len() > MOST_DIMENSIONS {
        return Err(too_many("dimensions in a shape", MOST_DIMENSIONS));
    }
    check_size(element.dtype, &shape, data.len()).map_err(|error| error.about("the .npy file"))?;
    if data.is_empty() || !is_fortran || shape.len() < 2 {
        return element.tensor(shape, file.slice_ref(data), charge);
    }
    charge.add(data.len())?;
    let mut out = Buffer::with_capacity(data.len());
    transpose(data, &shape, element.dtype.size(), &mut out);
    element.tensor(shape, out.freeze(), charge)
}

/// Splits a file into its header and its elements.
fn split(file: &[u8]) -> Option<(&str, &[u8])> {
    let (length, rest) = match *file.strip_prefix(MAGIC)? {
        [1, _, a, b, ref rest @ ..] => (u16::from_le_bytes([a, b]).into(), rest),
        [2 | 3, _, a, b, c, d, ref rest @ ..] => (u32::from_le_bytes([a, b, c, d]) as usize, rest),
        _ => return None,
    };
    let (header, data) = rest.split_at_checked(length).filter(|_| length <= LONGEST_HEADER)?;
    Some((str::from_utf8(header).ok()?, data))
}

/// Returns the `descr`, `fortran_order` and `shape` of a header, which is a Python dictionary.
fn describe(header: &str) -> Option<(&str, bool, Shape)> {
    const QUOTES: [char; 2] = ['\'', '"'];
    let after =
        |key| Some(header.split_once(key)?.1.strip_prefix(QUOTES)?.trim_start().strip_prefix(':')?.trim_start());
    // A structured type has a list here, and any other type a string.
    let descr = after("descr")?;
    let descr =
        descr.strip_prefix(QUOTES).map_or(descr.split_inclusive(']').next(), |text| text.split(QUOTES).next())?;
    let order = after("fortran_order").filter(|word| word.starts_with("True") || word.starts_with("False"))?;
    let sizes = after("shape")?.strip_prefix('(')?.split_once(')')?.0.trim_end().split_terminator(',');
    // Python 2 wrote an L after a long.
    let shape = sizes.map(|size| size.trim().trim_end_matches('L').parse().ok()).collect::<Option<_>>()?;
    Some((descr, order.starts_with('T'), shape))
}

/// Appends column-major elements of `size` bytes in row-major order.
fn transpose(data: &[u8], shape: &[usize], size: usize, out: &mut Vec<u8>) {
    let strides: Shape = (0..shape.len()).map(|axis| size * shape[..axis].iter().product::<usize>()).collect();
    let mut index = Shape::from_elem(0, shape.len());
    let mut at = 0;
    for _ in 0..data.len() / size {
        out.extend_from_slice(&data[at..at + size]);
        for axis in (0..shape.len()).rev() {
            (index[axis], at) = (index[axis] + 1, at + strides[axis]);
            if index[axis] < shape[axis] {
                break;
            }
            (index[axis], at) = (0, at - strides[axis] * shape[axis]);
        }
    }
}
