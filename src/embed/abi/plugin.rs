//! Loads the shared libraries that `--op_library` names, and registers their ops.

use std::{ffi::c_void, path::Path};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::op::{self, OpSource, oarlock_op};
use crate::{
    base::error::{Error, Kind, Report, Result, bail, error, loader_reason},
    config::flags::Flags,
    engine::user::OpTypes,
    os::exit,
};

const ENTRY: &str = "oarlock_plugin_op";
const MOST_OPS: usize = 4096;

pub(crate) fn load_all(flags: &Flags, types: &mut OpTypes, report: &mut Report) {
    for (library, origin) in flags.accumulated("op_library") {
        let path = flags.resolve(library);
        let loaded = load(&path, types).map_err(|error| Error { kind: Kind::Config, ..error });
        report
            .keep(loaded.map_err(|error| origin.locate(error.about(format_args!("--op_library {}", path.display())))));
    }
}

fn load(path: &Path, types: &mut OpTypes) -> Result<()> {
    if !path.is_file() {
        bail!(Config, "there is no such file in the working directory or beside a flag file");
    }
    // An absolute path is never searched for.
    let path = std::path::absolute(path).map_err(Error::file("find", path))?;
    let _guard = exit::enter()?;
    // SAFETY: the user vouches for the library, its initialisers and its entry point. It is never unloaded, since its
    // threads and exit handlers could outlive it.
    unsafe {
        // Binding every symbol now turns a missing one into this error, rather than a crash at the first request.
        let library = Library::open(Some(&path), RTLD_NOW | RTLD_LOCAL).map_err(|cause| {
            let reason = loader_reason(&cause);
            let advice = match reason.contains("undefined symbol: oarlock_") {
                true => "a plug-in calls Oarlock only through the table that its functions are given",
                false => "build it with -shared -fPIC, and link all that it uses",
            };
            error!(Config, "cannot load it: {reason}; {advice}")
        })?;
        let entry = library.get::<unsafe extern "C" fn(usize) -> *const oarlock_op>(ENTRY).map(|entry| *entry);
        std::mem::forget(library);
        let entry =
            entry.map_err(|_| error!(Config, "it does not export {ENTRY}; define that as oarlock.h declares it"))?;
        exit::guard(entry as *const c_void);
        let mut ops = (0..MOST_OPS).map(|index| entry(index)).take_while(|op| !op.is_null()).peekable();
        if ops.peek().is_none() {
            bail!(Config, "it holds no op; {ENTRY}(0) must return the first");
        }
        ops.enumerate().try_for_each(|(index, op)| match index > 0 && op == entry(index - 1) {
            true => bail!(Config, "{ENTRY} gives one op again and again; it must return NULL after its last"),
            false => op::register(op, OpSource::Plugin, types),
        })
    }
}
