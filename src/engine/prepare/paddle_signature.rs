//! Reads the inputs and outputs that a Paddle program declares.

use std::{fs, path::Path};

use prost::Message;

use crate::base::{
    error::{Error, Result, bail, error},
    proto::paddle_program::{Block, Program},
    tensor::{DType, Signature, TensorInfo},
};

pub fn read(program: &Path) -> Result<Signature> {
    let bytes = fs::read(program).map_err(Error::file("read", program))?;
    let block =
        Program::decode(&bytes[..]).ok().and_then(|program| program.blocks.into_iter().next()).unwrap_or_default();
    Ok(Signature { inputs: tensors(&block, "feed")?, outputs: tensors(&block, "fetch")? })
}

/// Returns the variables of the operators of this type, in the order of their `col`.
fn tensors(block: &Block, kind: &str) -> Result<Vec<TensorInfo>> {
    let mut operators: Vec<_> = block.operators.iter().filter(|operator| operator.r#type() == kind).collect();
    operators
        .sort_by_key(|operator| operator.attributes.iter().find(|each| each.name() == "col").map(|col| col.number()));
    let sides = operators.iter().flat_map(|operator| if kind == "feed" { &operator.outputs } else { &operator.inputs });
    let info = |name: &String| {
        let variable = block.variables.iter().find(|variable| variable.name() == name);
        let wrong = || error!(Config, "its {kind} {name:?} is no tensor of numbers; export the model without it");
        let dense = variable.and_then(|variable| variable.r#type.as_ref()?.dense.as_ref()).ok_or_else(wrong)?;
        let tensor = dense.tensor.as_ref().ok_or_else(wrong)?;
        let dtype = dtype(tensor.code()).ok_or_else(wrong)?;
        let dims: Vec<i64> = tensor.dims.iter().map(|&size| size.max(-1)).collect();
        TensorInfo::declare(name, dtype, Some(&dims), dense.lod_level().max(0) as usize)
    };
    let all: Vec<TensorInfo> = sides.flat_map(|side| &side.variables).map(info).collect::<Result<_>>()?;
    if all.is_empty() {
        bail!(Config, "its program has no {kind}; export it with save_inference_model");
    }
    Ok(all)
}

fn dtype(code: i32) -> Option<DType> {
    Some(match code {
        0 => DType::Bool,
        1 => DType::I16,
        2 => DType::I32,
        3 => DType::I64,
        4 => DType::F16,
        5 => DType::F32,
        6 => DType::F64,
        20 => DType::U8,
        21 => DType::I8,
        23 => DType::Complex64,
        24 => DType::Complex128,
        _ => return None,
    })
}
