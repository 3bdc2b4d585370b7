//! Converts between tensors and the text of a pipeline's values. The text is parsed, never evaluated.

use std::fmt::Write;

use bytes::Bytes;

use crate::{
    base::{
        error::{Error, Kind, Result, bail, error, quote},
        request::MOST_DIMENSIONS,
        tensor::{DType, Data, Shape, Tensor, TensorInfo},
    },
    codec::{
        budget::Charge,
        plain::{Builder, Scalar, elements, shape::of_empty_lists},
    },
};

/// Parses nested lists, NumPy's `repr`, or bare numbers with `;` between rows.
pub fn read(text: &[u8], info: &TensorInfo) -> Result<Tensor> {
    let text =
        str::from_utf8(text).map_err(|_| error!(InvalidInput, "it is no text; send numbers such as 1, 2.5"))?.trim();
    if let Some(shape) = stated_empty_shape(text) {
        let data = if info.dtype == DType::String { Data::Strings(Vec::new()) } else { Data::Dense(Bytes::new()) };
        return Ok(fitted(Tensor::new(info.dtype, shape, data)?, info));
    }
    let text = text.strip_prefix("array(").map_or(text, |inner| {
        let end = ["dtype=", "shape="].iter().filter_map(|word| inner.find(word)).min();
        inner[..end.unwrap_or(inner.len())].trim_end_matches([')', ',', ' ', '\n'])
    });
    let wrapped;
    let text = if text.starts_with('[') {
        text
    } else {
        let rows = text.trim_end_matches(';');
        wrapped = if rows.contains(';') { format!("[[{}]]", rows.replace(';', "][")) } else { format!("[{rows}]") };
        &wrapped
    };
    let joins_digits = |mark: u8| {
        text.as_bytes().windows(3).any(|three| matches!(*three, [b'0'..=b'9', middle, b'0'..=b'9'] if middle == mark))
    };
    if joins_digits(b' ') && joins_digits(b',') {
        bail!(
            InvalidInput,
            "both spaces and commas stand between digits; write decimals as 0.5, and use one separator"
        );
    }
    let mut builder = Builder::new(info.dtype);
    let charge = &mut Charge::free();
    let mut is_whole = false;
    let is_mark = |c: char| matches!(c, '[' | ']' | ',') || c.is_whitespace();
    let mut is_after_comma = false;
    for piece in text.split_inclusive(is_mark) {
        let word = piece.trim_end_matches(is_mark);
        let mark = &piece[word.len()..];
        if is_whole && !piece.trim().is_empty() {
            bail!(InvalidInput, "{} follows the last bracket; put brackets around all of it", quote(piece));
        }
        if ["null", "None"].contains(&word) {
            builder.null(charge)?;
        } else if !word.is_empty() {
            builder.scalar(number(word)?, charge)?;
        } else if mark == "," && is_after_comma {
            bail!(InvalidInput, "a number is missing between two commas; write it");
        }
        is_after_comma = mark == "," || (is_after_comma && piece.trim().is_empty());
        match mark {
            "[" => builder.open()?,
            "]" => builder.close().map(|()| is_whole = !builder.is_in_list())?,
            _ => {}
        }
    }
    if !is_whole {
        bail!(InvalidInput, "a bracket is not closed; send the whole value");
    }
    builder.finish().map(|tensor| fitted(tensor, info))
}

/// Parses the shape of NumPy's `array([], shape=(2, 0, 4))`, or of our own `array([]).reshape([2, 0, 4])`.
fn stated_empty_shape(text: &str) -> Option<Shape> {
    let (_, rest) = text.strip_prefix("array([]")?.split_once("shape")?;
    let (sizes, _) = rest.trim_start_matches(['=', '(', '[']).split_once([')', ']'])?;
    let shape: Shape = sizes.split_terminator(',').map(|size| size.trim().parse().ok()).collect::<Option<_>>()?;
    (shape.len() <= MOST_DIMENSIONS).then_some(shape)
}

fn number(word: &str) -> Result<Scalar> {
    match word {
        "True" | "true" => Ok(Scalar::Bool(true)),
        "False" | "false" => Ok(Scalar::Bool(false)),
        "..." => bail!(InvalidInput, "NumPy left out elements as `...`; send a tensor, or set its print threshold"),
        _ if word.contains(|c: char| c.is_ascii_digit()) && word.parse().is_ok_and(f64::is_infinite) => {
            bail!(InvalidInput, "float64 cannot hold {}; send a smaller number, or inf", quote(word))
        }
        _ => {
            let whole = word.parse().map(Scalar::Int).or(word.parse().map(Scalar::Large));
            whole.or(word.parse().map(Scalar::Double)).map_err(|_| {
                error!(InvalidInput, "{} is no number; send them as in 1, 2; 3, 4 or [[1, 2], [3, 4]]", quote(word))
            })
        }
    }
}

/// Reshapes a tensor to fit its input, since text is often flat or has no batch dimension.
fn fitted(tensor: Tensor, info: &TensorInfo) -> Tensor {
    let shape = tensor.shape();
    let count = tensor.data().elements(tensor.dtype());
    let inner: Option<Shape> = info.dims.as_ref().and_then(|dims| dims.get(1..)?.iter().copied().collect());
    let in_rows = inner
        .filter(|_| shape.len() == 1)
        .map(|inner| [&[count / inner.iter().product::<usize>().max(1)], &inner[..]].concat());
    let empty = of_empty_lists(shape, info).map(Shape::into_vec);
    let candidates = [shape.to_vec(), [&[1], shape].concat(), Vec::new()].into_iter().chain(empty).chain(in_rows);
    let mut fitting = candidates.filter(|shape| info.fits(shape));
    fitting.find_map(|shape| tensor.clone().reshaped(shape.into())).unwrap_or(tensor)
}

/// Writes a scalar string as it is, and any other tensor as NumPy's `repr`. The `repr` is on one line and has all
/// digits, because clients evaluate it.
pub fn write(tensor: &Tensor) -> Result<String> {
    let dtype = tensor.dtype();
    let shape = tensor.shape();
    let not_text =
        |_| Error { kind: Kind::Coded(7000), message: "it is bytes that are not UTF-8; return it as base64".into() };
    let strings: Vec<&str> =
        tensor.strings().iter().map(|each| str::from_utf8(each)).collect::<Result<_, _>>().map_err(not_text)?;
    if let ([], [text]) = (shape, &strings[..]) {
        return Ok((*text).into());
    }
    if shape.contains(&0) {
        let kind = if dtype == DType::String { "object" } else { dtype.numpy_name() };
        return Ok(format!("array([], dtype={kind}).reshape({shape:?})"));
    }
    let mut out = String::from("array(");
    // These are the numbers of elements in a list at each depth, from the innermost out.
    let spans: Shape = (0..shape.len()).rev().map(|axis| shape[axis..].iter().product()).collect();
    for index in 0..tensor.data().elements(dtype) {
        out.extend(spans.iter().take_while(|&&span| index % span == 0).map(|_| '['));
        match strings.get(index) {
            Some(string) => out += &serde_json::to_string(string).expect("a string is JSON"),
            None => element(dtype, &tensor.bytes()[index * dtype.size()..][..dtype.size()], &mut out),
        }
        out.extend(spans.iter().take_while(|&&span| (index + 1) % span == 0).map(|_| ']'));
        out += ", ";
    }
    out.truncate(out.len() - 2);
    match dtype {
        DType::I64 | DType::F64 | DType::Bool | DType::Complex128 | DType::String => out += ")",
        DType::BF16 => out += ", dtype=float32)",
        _ => _ = write!(out, ", dtype={})", dtype.numpy_name()),
    }
    Ok(out)
}

fn element(dtype: DType, bytes: &[u8], out: &mut String) {
    if elements::is_complex(dtype) {
        let part = if bytes.len() == 8 { DType::F32 } else { DType::F64 };
        let (real, imaginary) = bytes.split_at(bytes.len() / 2);
        *out += "complex(";
        element(part, real, out);
        *out += ", ";
        element(part, imaginary, out);
        return *out += ")";
    }
    let start = out.len();
    _ = match elements::get(dtype, bytes) {
        Scalar::Bool(value) => out.write_str(if value { "True" } else { "False" }),
        Scalar::Int(value) => write!(out, "{value}"),
        Scalar::Large(value) => write!(out, "{value}"),
        Scalar::Single(value) => write!(out, "{value:?}"),
        Scalar::Double(value) => write!(out, "{value:?}"),
    };
    if out[start..] == *"NaN" {
        out[start..].make_ascii_lowercase();
    }
}
