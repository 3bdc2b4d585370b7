//! Writes out the config files that `--model` stands for.

use std::{fmt::Write, path::PathBuf};

use super::{
    flag_op::{FlagOp, OP_FLAGS},
    known::{INFER, READER, RESPONSE},
    model_flag::{self, LAUNCHER_PORT},
    quick_start::{self, QuickModel},
};
use crate::{
    base::{
        error::Report,
        proto::configure::EngineDesc,
        spec::{DEFAULT_SERVICE, Param},
    },
    config::{
        flags::{Flags, spelled},
        task,
    },
};

/// The flags that the files take the place of, or that are for the command itself.
const REPLACED: [&str; 4] = ["model", "task", "flagfile", "output_dir"];
const DECLARATIONS: &str = "serving_server_conf.prototxt";

pub enum InitFile {
    Text(String),
    /// A copy of this file or folder.
    Copy(PathBuf),
}

/// A workflow's node, with the parameters that the files beside its model give now.
struct Node<'a> {
    name: String,
    op: FlagOp<'a>,
    found: Vec<Param>,
}

/// Returns each file by its path in `folder`, which must be absolute. A model from the hub is copied there, since the cache
/// may be emptied.
pub fn init_files(
    flags: &Flags,
    op_types: &[&str],
    folder: &std::path::Path,
    report: &mut Report,
) -> Vec<(PathBuf, InitFile)> {
    let models = quick_start::models(flags, report);
    let ops = model_flag::ops_of_models(models.len(), flags, op_types, report);
    let is_chain = quick_start::is_chain(flags);
    let mut files: Vec<(PathBuf, InitFile)> = Vec::new();
    let mut resource = String::new();
    let mut names = Vec::new();
    for (index, model) in models.iter().enumerate() {
        let name = if is_chain { model_flag::node_name(&ops, index) } else { model.name.clone() };
        let path = std::path::absolute(flags.resolve(&model.path)).unwrap_or_default();
        let mut desc = model_flag::engine_of(
            &QuickModel { path: path.clone(), hub_name: None, ..model.clone() },
            name.clone(),
            flags,
        );
        if model.hub_name.is_some() {
            let from = task::folder_of(&path);
            let to = folder.join("models").join(&model.name);
            for text in [&mut desc.model_dir, &mut desc.reloadable_meta] {
                *text = text.replacen(&*from.to_string_lossy(), &to.to_string_lossy(), 1);
            }
            files.push((to, InitFile::Copy(from)));
        }
        let declared = Some(path.join(DECLARATIONS)).filter(|file| file.is_file());
        let general = format!("{name}/general_model.prototxt");
        files.push((folder.join(&general), declared.map_or(InitFile::Text(String::new()), InitFile::Copy)));
        let toolkit = format!("{name}/model_toolkit.prototxt");
        files.push((folder.join(&toolkit), InitFile::Text(engine(&desc))));
        for (stem, file) in [("model_toolkit", toolkit), ("general_model", general)] {
            _ = writeln!(
                resource,
                "{stem}_path: {}\n{stem}_file: {}",
                quoted(&folder.to_string_lossy()),
                quoted(&file)
            );
        }
        names.push(name);
    }

    let plain = |(name, op)| Node { name, op, found: Vec::new() };
    let mut services: Vec<(String, Vec<Node>)> = Vec::new();
    for model in &models {
        let Some(spec) = &model.task else { continue };
        let path = flags.resolve(&model.path);
        let settings = task::settings(spec, Some(&task::model_in(&path).unwrap_or(path)));
        let mut found = report.keep(settings).map(|settings| settings.params).unwrap_or_default();
        found.retain(|param| !spec.params.contains(param));
        let op = FlagOp { kind: spec.task.op_type(), params: spec.params.clone() };
        services.push((model.name.clone(), vec![Node { name: model.name.clone(), op, found }]));
    }
    if flags.model_flags == 1 {
        let nodes = model_flag::chain_nodes(names, ops, flags, op_types, report);
        services.push((DEFAULT_SERVICE.into(), nodes.into_iter().map(plain).collect()));
    } else {
        let raw = |model: &QuickModel| vec![plain((model.name.clone(), FlagOp::plain(INFER)))];
        services.extend(models.iter().map(|model| (model_flag::raw_name(model), raw(model))));
    }
    // A workflow can be called by its own name too, so a service of the hub's name answers to both.
    let service = |(name, _): &(String, _)| {
        let own = models.iter().find(|model| model.name == *name && model.task.is_some());
        let title = own.and_then(|model| model.hub_name.as_ref()).unwrap_or(name);
        format!("services {{ name: {} workflows: {} }}\n", quoted(title), quoted(name))
    };
    let texts = [
        ("infer_service.prototxt", services.iter().map(service).collect()),
        ("workflow.prototxt", services.iter().map(|(name, nodes)| workflow(name, nodes)).collect()),
        ("resource.prototxt", resource),
        ("proj.conf", flag_file(flags, &folder.to_string_lossy())),
    ];
    files.extend(texts.map(|(name, text)| (folder.join(name), InitFile::Text(text))));
    files
}

/// Returns a string of the text format. It keeps other letters than ASCII's, which that format reads as UTF-8.
fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n").replace('\r', r"\r"))
}

fn engine(desc: &EngineDesc) -> String {
    let fields = [
        ("name", &desc.name),
        ("type", &desc.r#type),
        ("model_dir", &desc.model_dir),
        ("reloadable_meta", &desc.reloadable_meta),
        ("reloadable_type", &desc.reloadable_type),
    ];
    let lines: String = fields.iter().map(|(key, value)| format!("  {key}: {}\n", quoted(value))).collect();
    let batching = match desc.runtime_thread_num {
        Some(threads) => format!("  runtime_thread_num: {threads}\n  batch_infer_size: 32\n"),
        None => "  # These merge requests into batches.\n  # runtime_thread_num: 2\n  # batch_infer_size: 32\n".into(),
    };
    format!("engines {{\n{lines}{batching}}}\n")
}

fn workflow(name: &str, nodes: &[Node]) -> String {
    let mut text = format!("workflows {{\n  name: {}\n  workflow_type: \"Sequence\"\n", quoted(name));
    _ = writeln!(text, "  nodes {{ name: \"request\" type: \"{READER}\" }}");
    let response = Node { name: "response".into(), op: FlagOp::plain(RESPONSE), found: Vec::new() };
    let param = |param: &Param| format!("params {{ key: {} value: {} }}", quoted(&param.key), quoted(&param.value));
    let mut before = "request";
    for Node { name, op, found } in nodes.iter().chain([&response]) {
        _ = writeln!(text, "  nodes {{\n    name: {}\n    type: {}", quoted(name), quoted(op.kind));
        _ = writeln!(text, "    dependencies {{ name: {} mode: \"RO\" }}", quoted(before));
        op.params.iter().for_each(|own| _ = writeln!(text, "    {}", param(own)));
        if !found.is_empty() {
            text += "    # The files beside the model say this. A line that is in force takes their place.\n";
        }
        found.iter().for_each(|own| _ = writeln!(text, "    # {}", param(own)));
        text += "  }\n";
        before = name;
    }
    text + "}\n"
}

/// Config files listen on every interface by default, so the file states the address that `--model` has.
fn flag_file(flags: &Flags, folder: &str) -> String {
    let word = |text: &str| if text.contains([' ', '#']) { format!("\"{text}\"") } else { text.into() };
    let mut lines =
        ["inferservice", "workflow", "resource"].map(|stem| format!("--{stem}_path={}", word(folder))).to_vec();
    lines.extend((!flags.is_set("host")).then(|| "--host=127.0.0.1".into()));
    lines.extend((!flags.is_set("port")).then(|| format!("--port={LAUNCHER_PORT}")));
    for name in flags.names().filter(|name| !REPLACED.contains(name) && !OP_FLAGS.contains(name)) {
        let values: Vec<String> = flags.values(name).into_iter().map(word).collect();
        lines.push(format!("--{}={}", spelled(name), values.join(" ")));
    }
    lines.join("\n") + "\n"
}
