//! `--model A B ...`: the chain that Paddle's launcher would have written, made in memory.

use std::path::Path;

use super::{
    engine, resource,
    workflow::{BUILT_IN, INFER, READER, RESPONSE, explain_op},
};
use crate::{
    config::flags::Flags,
    error::{Origin, Report},
    proto::configure::EngineDesc,
    spec::{ModelSpec, ServiceSpec, Spec, WorkflowSpec},
};

const LAUNCHER_PORT: u16 = 9393;

/// Fills in the models and the service, and returns the port.
pub fn load(flags: &Flags, op_types: &[&str], spec: &mut Spec, report: &mut Report) -> u16 {
    let paths = flags.list("model");
    report_other_flags(flags, op_types, paths.len(), report);
    spec.models = paths.iter().enumerate().filter_map(|(index, path)| model(path, index, flags, report)).collect();
    if spec.models.len() == paths.len() {
        let (reader, response) = (format!("{READER}_0"), format!("{RESPONSE}_0"));
        let workflow = WorkflowSpec::chain("workflow1", [&reader, &response], &spec.models.iter().collect::<Vec<_>>());
        spec.services.push(ServiceSpec::new("GeneralModelService", vec![workflow]));
    }
    if flags.origin("port").is_some() { flags.number("port") as u16 } else { LAUNCHER_PORT }
}

fn report_other_flags(flags: &Flags, op_types: &[&str], models: usize, report: &mut Report) {
    for name in ["inferservice", "workflow", "resource"]
        .iter()
        .flat_map(|stem| [format!("{stem}_path"), format!("{stem}_file")])
    {
        if let Some(origin) = flags.origin(&name) {
            report.notice(origin, format!("--{name} has no effect: --model takes the place of the config files"));
        }
    }
    for name in ["runtime_thread_num", "batch_infer_size", "cpu_math_thread_num", "gpu_ids", "op"] {
        if let Some(origin) = flags.origin(name).filter(|_| flags.list(name).len() > models) {
            report.notice(origin, format!("--{name} has more values than there are models; the rest have no effect"));
        }
    }
    for op in flags.list("op").iter().filter(|op| !BUILT_IN.contains(&op.as_str())) {
        let problem = match op_types.contains(&op.as_str()) {
            true => format!("{op} is user-defined, so it needs a node in a workflow file; use --flagfile, not --model"),
            false => explain_op(op, op_types),
        };
        report.error(flags.origin("op").unwrap_or(&Origin::CommandLine), format!("--op: {problem}"));
    }
    if let Some(origin) = flags.origin("op_library") {
        report.notice(origin, "--op_library has no effect with --model: only a workflow file can use its ops");
    }
}

fn model(path: &str, index: usize, flags: &Flags, report: &mut Report) -> Option<ModelSpec> {
    let found = flags.resolve(path);
    // A bare file is its own marker.
    let marker = if found.is_dir() { Path::new(path).join("fluid_time_file") } else { path.into() };
    let desc = EngineDesc {
        name: format!("{INFER}_{index}"),
        r#type: "PADDLE_INFER".into(),
        reloadable_meta: marker.display().to_string(),
        reloadable_type: "timestamp_ne".into(),
        model_dir: path.into(),
        ..EngineDesc::default()
    };
    let model = engine::model(desc, index, None, flags, report)?;
    let configs = ["serving_server_conf.prototxt", "serving_server_conf.stream.prototxt"].map(|name| found.join(name));
    let (feeds, fetches) = match configs.iter().find(|config| config.exists()) {
        Some(config) => resource::declarations(config, &Origin::CommandLine, report)?,
        None => Default::default(),
    };
    Some(ModelSpec { feeds, fetches, ..model })
}
