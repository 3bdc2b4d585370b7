//! Checks the tensors that a config declares against a model's real signature.
//!
//! Real configs are loose: their shapes drop variable dimensions and their LoD flags are often wrong, so those only
//! warn. A wrong name or type is an error only for a model that the reader feeds directly.

use crate::base::{
    error::{Report, list},
    spec::{Declared, ModelSpec},
    tensor::{Signature, TensorInfo},
};

pub fn check(model: &ModelSpec, signature: &Signature, strict: bool, report: &mut Report) {
    let sides =
        [("feed", "inputs", &model.feeds, &signature.inputs), ("fetch", "outputs", &model.fetches, &signature.outputs)];
    for (side, ports, all_declared, real) in sides {
        for (index, declared) in all_declared.iter().enumerate() {
            let name = &declared.name;
            let at = &declared.origin;
            let mut problem = |text: String| if strict { report.error(at, text) } else { report.notice(at, text) };
            let Some(info) = real.iter().find(|info| info.name == *name) else {
                let both = format!(
                    "the config has {}; its {ports} are {}",
                    list(all_declared.iter().map(|each| format!("{:?}", each.name))),
                    list(real)
                );
                let advice = match real.get(index) {
                    Some(info) if side == "fetch" && !strict => format!("by position it stands for {:?}", info.name),
                    _ => "make `name` one of those, and keep your own in `alias_name`".into(),
                };
                problem(format!("{} has no {side} {name:?}: {both}; {advice}", model.key));
                continue;
            };
            if info.dtype != declared.dtype {
                let advice = info
                    .dtype
                    .to_paddle()
                    .map_or("add a Cast to the model".into(), |code| format!("set `{side}_type: {code}`"));
                problem(format!(
                    "{side} {name:?} is declared {}, but {} has {info}; {advice}",
                    declared.dtype, model.key
                ));
            }
            if !shape_agrees(declared, info) {
                report.notice(
                    at,
                    format!(
                        "{side} {name:?} is declared with shape {:?}, but the model has {info}, which is what counts",
                        declared.shape
                    ),
                );
            }
            if info.lod_levels > 0 && !declared.has_lod {
                report.notice(at, format!("{side} {name:?} has LoD offsets in the model; set `is_lod_tensor: true` so that clients use them"));
            }
        }
    }
    for info in signature
        .inputs
        .iter()
        .filter(|info| strict && !model.feeds.is_empty() && !model.feeds.iter().any(|feed| feed.name == info.name))
    {
        report.notice(
            &model.feeds[0].origin,
            format!("the model also takes {info}, which no feed_var declares; requests must still send it"),
        );
    }
}

/// Returns the output for a declared fetch: the one of the same name or else, as in Paddle, the one in its position.
pub fn output_of(fetch: &Declared, position: usize, signature: &Signature) -> Option<usize> {
    let outputs = &signature.outputs;
    outputs.iter().position(|info| info.name == fetch.name).or((position < outputs.len()).then_some(position))
}

fn shape_agrees(declared: &Declared, info: &TensorInfo) -> bool {
    let Some(dims) = info.signed_dims() else { return true };
    let like = |dims: &[i64]| {
        dims.len() == declared.shape.len() && dims.iter().zip(&declared.shape).all(|(a, b)| a == b || *a < 0 || *b < 0)
    };
    let without_variable: Vec<i64> = dims.iter().copied().filter(|&size| size >= 0).collect();
    declared.shape.is_empty()
        || declared.shape == [-1]
        || like(&dims)
        || like(dims.get(1..).unwrap_or(&[]))
        || like(&without_variable)
}
