//! Converts numbers to and from a tensor's bytes. A float type rounds a value, and any other must hold it exactly.

use half::{bf16, f16};

use super::tokens::Scalar;
use crate::base::tensor::DType;

/// Appends one element, or nothing if `dtype` cannot hold `value`.
pub fn push(dtype: DType, value: Scalar, out: &mut Vec<u8>) -> Option<()> {
    macro_rules! whole {
        ($kind:ty) => {
            out.extend_from_slice(&<$kind>::try_from(whole(value)?).ok()?.to_le_bytes())
        };
    }
    macro_rules! real {
        ($round:expr) => {{
            let exact = real(value)?;
            let rounded = Some($round(exact)).filter(|rounded| rounded.is_finite() == exact.is_finite())?;
            out.extend_from_slice(&rounded.to_le_bytes())
        }};
    }
    match dtype {
        DType::Bool => out.push(match value {
            Scalar::Bool(value) => value.into(),
            _ => whole(value).filter(|bit| matches!(bit, 0 | 1))? as u8,
        }),
        DType::U8 => whole!(u8),
        DType::I8 => whole!(i8),
        DType::U16 => whole!(u16),
        DType::I16 => whole!(i16),
        DType::U32 => whole!(u32),
        DType::I32 => whole!(i32),
        DType::U64 => whole!(u64),
        DType::I64 => whole!(i64),
        DType::F16 => real!(f16::from_f64),
        DType::BF16 => real!(bf16::from_f64),
        DType::F32 => real!(|exact| exact as f32),
        DType::F64 => real!(|exact: f64| exact),
        DType::Complex64 | DType::Complex128 | DType::String => return None,
    }
    Some(())
}

fn whole(value: Scalar) -> Option<i128> {
    // From 2^53 on, a float may be a neighbour of the whole number that was meant.
    const EXACT: f64 = (1_u64 << 53) as f64;
    match value {
        Scalar::Int(value) => Some(value.into()),
        Scalar::Large(value) => Some(value.into()),
        _ => real(value).filter(|real| real.abs() < EXACT && real.fract() == 0.0).map(|real| (real as i64).into()),
    }
}

fn real(value: Scalar) -> Option<f64> {
    match value {
        Scalar::Bool(_) => None,
        Scalar::Int(value) => Some(value as f64),
        Scalar::Large(value) => Some(value as f64),
        Scalar::Single(value) => Some(value.into()),
        Scalar::Double(value) => Some(value),
    }
}

pub fn is_complex(dtype: DType) -> bool {
    matches!(dtype, DType::Complex64 | DType::Complex128)
}

/// Returns the value of one element, which must be neither complex nor a string.
pub fn get(dtype: DType, element: &[u8]) -> Scalar {
    macro_rules! read {
        ($kind:ty) => {
            <$kind>::from_le_bytes(element.try_into().expect("one element"))
        };
    }
    match dtype {
        DType::Bool => Scalar::Bool(element != [0]),
        DType::U8 => Scalar::Int(read!(u8).into()),
        DType::I8 => Scalar::Int(read!(i8).into()),
        DType::U16 => Scalar::Int(read!(u16).into()),
        DType::I16 => Scalar::Int(read!(i16).into()),
        DType::U32 => Scalar::Int(read!(u32).into()),
        DType::I32 => Scalar::Int(read!(i32).into()),
        DType::U64 => Scalar::unsigned(read!(u64)),
        DType::I64 => Scalar::Int(read!(i64)),
        DType::F16 => Scalar::Single(read!(f16).into()),
        DType::BF16 => Scalar::Single(read!(bf16).into()),
        DType::F32 => Scalar::Single(read!(f32)),
        DType::F64 => Scalar::Double(read!(f64)),
        DType::Complex64 | DType::Complex128 | DType::String => unreachable!("{dtype} has no scalar"),
    }
}
