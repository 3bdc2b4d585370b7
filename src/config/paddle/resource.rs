//! Reads the resource file, and the general_model file that it pairs with each model_toolkit file.

use std::path::{Path, PathBuf};

use super::{Defined, engine};
use crate::{
    base::{
        error::{Origin, Report},
        proto::configure::{GeneralModelConfig, ModelToolkitConf, ResourceConf},
        spec::{Declared, ModelSpec},
        tensor::DType,
    },
    config::{
        flags::{Flags, table},
        prototxt::{self, Place},
    },
};

pub struct Engines {
    pub defined: Defined<ModelSpec>,
    /// Whether every model_toolkit file could be read. If not, a name that is missing here may still be defined.
    pub complete: bool,
}

impl Engines {
    pub fn names(&self) -> Vec<&str> {
        self.defined.iter().map(|(name, _)| name.as_str()).collect()
    }
}

/// Joins `folder` and `file`. As in Paddle, `/x` means `folder/x`; if that does not exist, it is an absolute path.
pub fn join(folder: &str, file: &str) -> PathBuf {
    let inside = Path::new(folder).join(file.trim_start_matches('/'));
    if file.starts_with('/') && !inside.exists() { file.into() } else { inside }
}

fn has_general_models(conf: &ResourceConf) -> bool {
    !conf.general_model_path.is_empty() || !conf.general_model_file.is_empty()
}

/// Reports what is wrong in the file itself, and returns whether its lists pair up.
pub fn check(conf: &ResourceConf, place: Place, report: &mut Report) -> bool {
    report_unsupported(conf, place, report);
    let count = conf.model_toolkit_file.len();
    let with_general = has_general_models(conf);
    let mut pair_up = true;
    for (field, values, wanted) in [
        ("model_toolkit_path", &conf.model_toolkit_path, true),
        ("general_model_path", &conf.general_model_path, with_general),
        ("general_model_file", &conf.general_model_file, with_general),
    ] {
        if wanted && values.len() != count {
            let problem = format!("there are {} `{field}` and {count} `model_toolkit_file`", values.len());
            report.error(&place.at(field), format!("{problem}; they pair up in order, so give as many of each"));
            pair_up = false;
        }
    }
    pair_up
}

pub fn engines(conf: &ResourceConf, place: Place, flags: &Flags, report: &mut Report) -> Engines {
    let mut engines = Engines { defined: Vec::new(), complete: check(conf, place, report) };
    for index in 0..if engines.complete { conf.model_toolkit_file.len() } else { 0 } {
        let declared = if has_general_models(conf) {
            let path = flags.resolve(join(&conf.general_model_path[index], &conf.general_model_file[index]));
            declarations(&path, &place.nth("general_model_file", index).origin(), report)
        } else {
            Some(Default::default())
        };
        let path = flags.resolve(join(&conf.model_toolkit_path[index], &conf.model_toolkit_file[index]));
        let named_at = place.nth("model_toolkit_file", index).origin();
        let Some((toolkit, document)) = prototxt::read::<ModelToolkitConf>(&path, &named_at, report) else {
            engines.complete = false;
            continue;
        };
        for (number, desc) in toolkit.engines.into_iter().enumerate() {
            let name = desc.name.clone();
            let place = document.root().nth("engines", number);
            if engines.names().contains(&name.as_str()) {
                let problem = format!("there are two engines named {name:?}; rename one, and its node");
                report.error(&place.at("name"), problem);
                continue;
            }
            let model = engine::model(desc, engines.defined.len(), Some(place), flags, report);
            let model =
                model.zip(declared.clone()).map(|(model, (feeds, fetches))| ModelSpec { feeds, fetches, ..model });
            engines.defined.push((name, model));
        }
    }
    engines
}

fn report_unsupported(conf: &ResourceConf, place: Place, report: &mut Report) {
    for (field, set) in [
        ("cube_config_path", !conf.cube_config_path().is_empty()),
        ("cube_config_file", !conf.cube_config_file().is_empty()),
        ("cube_cache_path", !conf.cube_cache_path().is_empty()),
        ("cube_quant_bits", conf.cube_quant_bits() != 0),
    ] {
        if set {
            report.error(&place.at(field), format!("`{field}` is not supported: {}; remove this line", table::NO_CUBE));
        }
    }
    place.inert(&[("auth_product_name", conf.auth_product_name.is_some())], table::NO_AUTH, report);
    place.inert(&[("auth_container_id", conf.auth_container_id.is_some())], table::NO_AUTH, report);
}

type Declarations = (Vec<Declared>, Vec<Declared>);

/// Reads the feeds and fetches of a general_model file.
pub fn declarations(path: &Path, named_at: &Origin, report: &mut Report) -> Option<Declarations> {
    let (conf, document) = prototxt::read(path, named_at, report)?;
    feeds_and_fetches(&conf, document.root(), report)
}

pub fn feeds_and_fetches(conf: &GeneralModelConfig, root: Place, report: &mut Report) -> Option<Declarations> {
    let errors = report.errors.len();
    let GeneralModelConfig { feed_var, fetch_var, .. } = conf;
    let feeds =
        feed_var.iter().map(|var| (var.name(), var.alias_name(), var.feed_type(), &var.shape, var.is_lod_tensor()));
    let fetches =
        fetch_var.iter().map(|var| (var.name(), var.alias_name(), var.fetch_type(), &var.shape, var.is_lod_tensor()));
    let both = (declare("feed", feeds, root, report), declare("fetch", fetches, root, report));
    (report.errors.len() == errors).then_some(both)
}

/// Checks and converts one side's variables, each given as its name, alias, type code, shape and LoD flag.
fn declare<'a>(
    side: &str,
    variables: impl Iterator<Item = (&'a str, &'a str, i32, &'a Vec<i32>, bool)>,
    root: Place,
    report: &mut Report,
) -> Vec<Declared> {
    let mut all: Vec<Declared> = Vec::new();
    for (index, (name, alias, code, shape, has_lod)) in variables.enumerate() {
        let place = root.nth(&format!("{side}_var"), index);
        let alias = if alias.is_empty() { name } else { alias };
        if name.is_empty() {
            report.error(&place.origin(), format!("this {side}_var has no `name`; add the tensor's name in the model"));
        } else if all.iter().any(|earlier| earlier.alias == alias) {
            report.error(&place.at("alias_name"), format!("two {side}_vars have the alias {alias:?}; rename one"));
        }
        let Some(dtype) = DType::from_paddle(code) else {
            let problem = format!("{code} is no type; the types are {}", DType::paddle_codes());
            report.error(&place.at(&format!("{side}_type")), problem);
            continue;
        };
        let shape = shape.iter().map(|&size| size.into()).collect();
        all.push(Declared { name: name.into(), alias: alias.into(), dtype, shape, has_lod, origin: place.at("name") });
    }
    all
}
