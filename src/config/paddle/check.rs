//! Finds the mistakes that show in one of Paddle's files alone, using the same code that reads it for serving.

use std::path::Path;

use super::{
    engine,
    external_ops::{PYTHON, REMOTE},
    image_op, known, resource, services, workflow,
};
use crate::{
    base::{
        error::{Origin, Report},
        proto::configure::{EngineDesc, InferServiceConf, ModelToolkitConf, ResourceConf, WorkflowConf},
    },
    config::{flags::Flags, prototxt},
};

/// Checks a file of the `kind` that [`prototxt::check`] found. No file that it names is read.
pub fn check_file(path: &Path, kind: &str, report: &mut Report) {
    let flags = Flags::default();
    // Notices depend on the flags and the other files, so only the errors are kept.
    let mut found = Report::default();
    let at = &Origin::CommandLine;
    match kind {
        "general_model" => _ = resource::declarations(path, at, &mut found),
        "model_toolkit" => {
            if let Some((conf, document)) = prototxt::read::<ModelToolkitConf>(path, at, &mut found) {
                for (index, desc) in conf.engines.into_iter().enumerate() {
                    let place = document.root().nth("engines", index);
                    engine::model(EngineDesc { model_dir: ".".into(), ..desc }, index, Some(place), &flags, &mut found);
                }
            }
        }
        "resource" => {
            if let Some((conf, document)) = prototxt::read::<ResourceConf>(path, at, &mut found) {
                resource::check(&conf, document.root(), &mut found);
            }
        }
        "service" => {
            if let Some((conf, document)) = prototxt::read::<InferServiceConf>(path, at, &mut found) {
                services(&conf, document.root(), None, &mut found);
                super::port(conf.port, document.root(), &flags, &mut found);
            }
        }
        "workflow" => {
            if let Some((conf, document)) = prototxt::read::<WorkflowConf>(path, at, &mut found) {
                // Other ops may read files or come from a library, so only their places in the graph are checked.
                let types = conf.workflows.iter().flat_map(|each| &each.nodes).map(|node| node.r#type.as_str());
                let others: Vec<&str> = types.filter(|op| !known::BUILT_IN.contains(op) && *op != REMOTE).collect();
                let known = known::Known { flags: &flags, engines: None, op_types: &others };
                workflow::all(&conf, document.root(), known, &mut Vec::new(), &mut found);
                let ours = [&image_op::WITHOUT_MODELS[..], &image_op::WITH_MODELS, &[PYTHON]].concat();
                for op in others.iter().filter(|op| !ours.contains(op)) {
                    report.notice(&document.root().origin(), workflow::explain_op(op, &[]));
                }
            }
        }
        _ => {}
    }
    report.errors.extend(found.errors);
}
