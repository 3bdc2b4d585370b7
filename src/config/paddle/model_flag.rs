//! Serves `--model` by building a config in memory: the chain that Paddle's launcher would have written, and a service
//! for each model's task.

use std::path::Path;

use super::{
    engine,
    flag_op::{FlagOp, OP_FLAGS},
    known::{INFER, READER, RESPONSE},
    quick_start::{self, QuickModel},
    resource, user_op,
    workflow::explain_op,
};
use crate::{
    base::{
        error::{Origin, Report},
        proto::configure::{DagNode, EngineDesc},
        spec::{DEFAULT_SERVICE, ModelKey, ModelSpec, OpSpec, ServiceSpec, Spec, WorkflowSpec},
    },
    config::{
        flags::Flags,
        ops::{self, image},
        task,
    },
    os::threads,
};

pub const LAUNCHER_PORT: u16 = 9393;

/// Fills in the models and the services, and returns the port.
pub fn load(flags: &Flags, op_types: &[&str], spec: &mut Spec, report: &mut Report) -> u16 {
    let count = flags.list("model").len();
    report_other_flags(flags, count, report);
    let named = quick_start::models(flags, report);
    let ops = ops_of_models(count, flags, op_types, report);
    let model = |(index, model): (usize, &QuickModel)| {
        let name = if flags.model_flags > 1 { model.name.clone() } else { node_name(&ops, index) };
        let desc = engine_of(model, name, flags);
        let is_implicit = desc.runtime_thread_num.is_some();
        let mut spec = with_declarations(engine::model(desc, index, None, flags, report)?, report)?;
        spec.batching.is_implicit = is_implicit;
        Some(spec)
    };
    spec.models = named.iter().enumerate().filter_map(model).collect();
    if spec.models.len() == count {
        if flags.model_flags == 1 {
            let workflow = chain("workflow1", ops, &mut spec.models, flags, op_types, report);
            spec.services.push(ServiceSpec::new(DEFAULT_SERVICE, vec![workflow]));
        }
        named.iter().zip(spec.models.clone()).for_each(|(named, model)| add_services(named, model.key, flags, spec));
        let names = || spec.services.iter().map(|service| &service.name);
        if let Some((_, name)) = names().enumerate().find(|(index, name)| names().take(*index).any(|own| own == *name))
        {
            report.error(
                flags.at("model"),
                format!("two models would be served as {name:?}; name one, as in --model NAME=PATH"),
            );
        }
    }
    if flags.is_set("port") { flags.port("port") } else { LAUNCHER_PORT }
}

/// Returns the name of a chain's model. Nodes are numbered separately for each type.
pub fn node_name(ops: &[FlagOp], index: usize) -> String {
    let kind = ops[index].kind;
    format!("{kind}_{}", ops[..index].iter().filter(|op| op.kind == kind).count())
}

/// Returns the `engines` block that a model stands for. Short texts share batches unless a flag sets the threads.
pub fn engine_of(model: &QuickModel, name: String, flags: &Flags) -> EngineDesc {
    let takes_text = model.task.as_ref().is_some_and(|spec| spec.task.takes_text());
    let merges = takes_text && !flags.is_set("runtime_thread_num") && !flags.is_set("num_threads");
    let is_on_gpu = flags.is_on("use_trt") || flags.list("gpu_ids").iter().any(|ids| ids != "-1");
    let threads = if is_on_gpu { 2 } else { threads::cores().max(2) };
    let model_dir = model.path.display().to_string();
    let desc =
        EngineDesc { name, model_dir, runtime_thread_num: merges.then_some(threads as i32), ..EngineDesc::default() };
    let desc = with_marker(desc, flags);
    let inner = task::model_in(&flags.resolve(&model.path)).map(|file| file.display().to_string());
    // Nobody replaces the files of a download.
    let reloadable_type = if model.hub_name.is_some() { "none".into() } else { desc.reloadable_type };
    EngineDesc { model_dir: inner.unwrap_or(desc.model_dir), reloadable_type, ..desc }
}

/// Returns the name of the service that takes the raw tensors of one of several models.
pub fn raw_name(model: &QuickModel) -> String {
    if model.task.is_some() { format!("{}-raw", model.name) } else { model.name.clone() }
}

fn add_services(model: &QuickModel, key: ModelKey, flags: &Flags, spec: &mut Spec) {
    let service = |name: &str, op| {
        ServiceSpec::new(name, vec![WorkflowSpec::chain(name, ["request", "response"], [(&*model.name, op)])])
    };
    if let Some(task) = &model.task {
        let service = service(&model.name, OpSpec::Task(task.clone(), key.clone()));
        let hub_name = model.hub_name.as_deref().map(Into::into);
        spec.default_task = (flags.model_flags == 1).then(|| service.name.clone());
        spec.services.push(ServiceSpec { is_optional: model.is_guessed, hub_name, ..service });
    }
    if flags.model_flags > 1 {
        spec.services.push(service(&raw_name(model), OpSpec::Infer(key)));
    }
}

/// Returns the op of each of `count` models' nodes.
pub fn ops_of_models<'a>(count: usize, flags: &'a Flags, op_types: &[&str], report: &mut Report) -> Vec<FlagOp<'a>> {
    let at = flags.at("op");
    let given = flags.list("op").iter().filter(|op| ![READER, RESPONSE].contains(&op.as_str()));
    let mut ops: Vec<FlagOp> = given.map(|text| FlagOp::parse(text, "op", flags, report)).collect();
    for &FlagOp { kind, ref params } in &ops {
        let problem = match () {
            _ if kind == INFER && !params.is_empty() => format!("{INFER} has no parameters; remove them"),
            _ if op_types.contains(&kind) || kind == INFER || ops::has_model(kind) => continue,
            _ if image::WITHOUT_MODELS.contains(&kind) => {
                format!("{kind} runs no model; name it in --before_op or --after_op")
            }
            _ => explain_op(kind, op_types),
        };
        report.error(at, format!("--op: {problem}"));
    }
    if ops.len() > count {
        report.notice(at, "--op has more values than there are models; the rest have no effect");
    }
    // Paddle's launcher recognises its own OCR example by this folder name.
    if ops.is_empty() && matches!(flags.list("model"), [first, _] if first == "ocr_det_model") {
        ops.push(FlagOp::plain(image::PADDLE_DETECTION));
    }
    ops.resize(count, FlagOp::plain(INFER));
    ops
}

/// Returns the nodes between a chain's reader and its response. `names` are those of the models.
pub fn chain_nodes<'a>(
    names: Vec<String>,
    ops: Vec<FlagOp<'a>>,
    flags: &'a Flags,
    op_types: &[&str],
    report: &mut Report,
) -> Vec<(String, FlagOp<'a>)> {
    let [before, after] = ["before_op", "after_op"].map(|flag| {
        let mut nodes = Vec::new();
        for (index, text) in flags.list(flag).iter().enumerate() {
            let op = FlagOp::parse(text, flag, flags, report);
            let kind = op.kind;
            if op_types.contains(&kind) || image::WITHOUT_MODELS.contains(&kind) {
                nodes.push((format!("{flag}_{index}"), op));
            } else if kind == INFER || ops::has_model(kind) {
                report.error(flags.at(flag), format!("--{flag}: {kind} runs a model; name it in --op"));
            } else {
                report.error(flags.at(flag), format!("--{flag}: {}", explain_op(kind, op_types)));
            }
        }
        nodes
    });
    [before, names.into_iter().zip(ops).collect(), after].concat()
}

/// Builds the workflow in which each of `models` has one of `ops`, between those of `--before_op` and `--after_op`.
/// It adds the specs of the user-defined ops to `models`.
pub fn chain(
    workflow: &str,
    ops: Vec<FlagOp>,
    models: &mut Vec<ModelSpec>,
    flags: &Flags,
    op_types: &[&str],
    report: &mut Report,
) -> WorkflowSpec {
    let names = models.iter().map(|model| model.key.name.to_string()).collect();
    let nodes = chain_nodes(names, ops, flags, op_types, report);
    let inner = nodes.iter().map(|(name, FlagOp { kind, params })| {
        let op = if op_types.contains(kind) {
            let node = DagNode { name: name.clone(), r#type: (*kind).into(), ..DagNode::default() };
            models.push(user_op::of_flag(workflow, node, params.clone(), flags, report));
            OpSpec::Infer(models[models.len() - 1].key.clone())
        } else {
            ops::op(kind, name, params, flags, report).unwrap_or(OpSpec::Infer(ModelKey::unversioned(name)))
        };
        (name.as_str(), op)
    });
    WorkflowSpec::chain(workflow, [&format!("{READER}_0"), &format!("{RESPONSE}_0")], inner)
}

fn report_other_flags(flags: &Flags, models: usize, report: &mut Report) {
    for stem in ["inferservice", "workflow", "resource"] {
        let names = [&*format!("{stem}_path"), &*format!("{stem}_file")];
        flags.notice(names, "has no effect: --model takes the place of the config files", report);
    }
    let per_model = ["runtime_thread_num", "batch_infer_size", "cpu_math_thread_num", "engine", "gpu_ids", "task"];
    let too_long = per_model.into_iter().filter(|name| flags.list(name).len() > models);
    flags.notice(too_long, "has more values than there are models; the rest have no effect", report);
    if !OP_FLAGS.iter().any(|name| flags.is_set(name)) {
        flags.notice(
            ["op_library"],
            "has no effect with --model, unless --before_op, --op or --after_op names its ops",
            report,
        );
    }
}

/// Builds the spec of `desc`, taking the reload marker and the aliases from the files in its `model_dir`.
pub fn model_in_folder(desc: EngineDesc, index: usize, flags: &Flags, report: &mut Report) -> Option<ModelSpec> {
    with_declarations(engine::model(with_marker(desc, flags), index, None, flags, report)?, report)
}

fn with_marker(desc: EngineDesc, flags: &Flags) -> EngineDesc {
    let path = &desc.model_dir;
    // A model that is a single file is its own reload marker.
    let marker = if flags.resolve(path).is_dir() { Path::new(path).join("fluid_time_file") } else { path.into() };
    EngineDesc {
        r#type: "PADDLE_INFER".into(),
        reloadable_meta: marker.display().to_string(),
        reloadable_type: "timestamp_ne".into(),
        ..desc
    }
}

/// Gives a model the feeds and fetches that the config in its folder declares, if it has one.
pub fn with_declarations(model: ModelSpec, report: &mut Report) -> Option<ModelSpec> {
    let Some(found) = model.path() else { return Some(model) };
    let configs = ["serving_server_conf.prototxt", "serving_server_conf.stream.prototxt"].map(|name| found.join(name));
    let (feeds, fetches) = match configs.iter().find(|config| config.exists()) {
        Some(config) => resource::declarations(config, &Origin::CommandLine, report)?,
        None => Default::default(),
    };
    Some(ModelSpec { feeds, fetches, ..model })
}
