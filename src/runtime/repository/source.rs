//! Decides which of a Triton repository's models should serve, and hands each change to the runtime as one transaction.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use super::{Command, volumes::Volumes};
use crate::{
    base::{
        error::{Error, Kind, Result, bail, error, list, quote},
        spec::{ModelSpec, Spec},
        tensor::Name,
    },
    config::triton::{Entry, Mode, Source, Upload},
    engine::prepare::Fingerprint,
    runtime::{
        Failure, Runtime,
        lifecycle::{Change, Due, ModelSource},
    },
};

/// The shortest wait between checks while a model settles, so that a settle time of 0 does not make a busy loop.
const SHORTEST_WAIT: Duration = Duration::from_millis(10);

pub const NO_MODELS: &str = "the repository has no model folders; a model's file goes at REPOSITORY/NAME/1/model.onnx";

pub struct RepositorySource {
    source: Arc<Source>,
    runtime: Arc<Runtime>,
    /// The spec that every published one starts from. It has the runtime's limits, and no models.
    base: Spec,
    gpus: u32,
    live: BTreeMap<Name, Entry>,
    /// The models that are live only because an ensemble needed them.
    dependencies: BTreeSet<Name>,
    /// Each folder's stamp at its last try.
    tried: BTreeMap<Name, u64>,
    /// The model folders that were present at the last check.
    present: BTreeSet<Name>,
    /// In poll mode, the files of each live model's versions as they were loaded.
    loaded_files: BTreeMap<Name, Vec<Fingerprint>>,
    volumes: Volumes,
    is_starting: bool,
}

/// A group of loads that are asked for together. It reads each model once, and loads a member before its ensemble.
#[derive(Default)]
struct LoadGroup {
    /// The members that may be loaded in this group, or `None` if any may.
    open: Option<BTreeSet<Name>>,
    /// Whether files that have not changed are loaded again.
    is_forced: bool,
    done: BTreeMap<Name, Result<()>>,
}

/// One model's load, as it is recorded once the outcome is known.
struct Attempt {
    name: Name,
    stamp: u64,
    /// The versions that were live, if any were.
    before: Option<BTreeSet<u64>>,
    /// The versions that the config asks for. The set is empty if the config could not be read.
    wanted: BTreeSet<u64>,
}

impl ModelSource for RepositorySource {
    type Key = Name;
    type Stamp = u64;
    type Command = Command;

    const MERGES_COMMANDS: bool = false;

    /// Lists the folders that are new, changed or gone since their last try, and those whose last try failed.
    fn changes(&mut self) -> Result<Vec<(Name, Change<u64>)>> {
        if self.poll_interval().is_none() {
            return Ok(Vec::new());
        }
        let listings = self.source.listings()?;
        let unreachable = self.volumes.unreachable(&listings);
        self.present = listings.into_iter().flat_map(|listing| listing.names).collect();
        let known = self.tried.keys().filter(|name| !unreachable.contains(*name));
        let change = |name: &Name| {
            let stamp = self.source.stamp(name);
            let is_tried = self.tried.get(name) == Some(&stamp);
            let change = || Change { stamp, settle: self.settle_time(name), has_failed: is_tried };
            (!is_tried || self.has_failed(name)).then(|| (name.clone(), change()))
        };
        Ok(self.present.iter().chain(known).collect::<BTreeSet<_>>().into_iter().filter_map(change).collect())
    }

    /// Loads the due changes. Models that an ensemble links go live together, so each waits until all have settled.
    fn load(&mut self, due: BTreeMap<Name, Due<u64>>, mut settling: BTreeSet<Name>) -> Vec<(Name, bool)> {
        let (kept, gone): (BTreeSet<Name>, BTreeSet<Name>) =
            due.into_keys().partition(|name| self.present.contains(name));
        let (updated, new): (BTreeSet<Name>, BTreeSet<Name>) =
            kept.into_iter().partition(|name| self.live.contains_key(name));
        let mut group = LoadGroup { open: Some(new.clone()), ..LoadGroup::default() };
        new.iter().for_each(|name| _ = self.load_one(name, &Upload::default(), &mut group));
        for name in &updated {
            let linked = self.linked(name);
            if linked.iter().any(|other| settling.contains(other) && !updated.contains(other)) {
                settling.insert(name.clone());
            } else if !group.done.contains_key(name) {
                // A linked model whose last load failed may have needed this change, so it is retried in the same load.
                let (due, rest): (Vec<Name>, Vec<Name>) = linked.into_iter().partition(|other| updated.contains(other));
                let all = [due.clone(), rest.into_iter().filter(|other| self.has_failed(other)).collect()].concat();
                if self.load_together(all.clone(), &Upload::default(), &mut group).is_err() && all != due {
                    _ = self.load_together(due, &Upload::default(), &mut group);
                }
            }
        }
        if group.done.values().any(Result::is_ok) {
            self.retry_ensembles(&settling);
        }
        let unloaded = self.unload(&gone);
        match &unloaded {
            Ok(()) => self.tried.retain(|name, _| !gone.contains(name)),
            Err(error) => tracing::error!("{} stayed loaded: {error}", list(&gone)),
        }
        let loads = group.done.into_iter().map(|(name, outcome)| (name, outcome.is_ok()));
        loads.chain(gone.into_iter().map(|name| (name, unloaded.is_ok()))).collect()
    }

    fn execute(&mut self, command: Command) -> Result<()> {
        match command {
            Command::Load(name, upload) => {
                let is_broken = self
                    .runtime
                    .routes()
                    .versions(&name)
                    .any(|(_, each)| each.as_ref().is_ok_and(|each| each.readiness().is_err()));
                let outcome =
                    self.load_one(&name, &upload, &mut LoadGroup { is_forced: is_broken, ..LoadGroup::default() });
                self.dependencies.remove(&name);
                outcome.map_err(|error| Error {
                    kind: Kind::Config,
                    ..error.about(format_args!("failed to load '{name}'"))
                })
            }
            Command::Unload(name, with_members) => self.unload(&self.unloaded_with(name, with_members)),
            Command::Reload(name) => {
                let known = self.source.names()?;
                if let Some(name) = name.as_ref().filter(|name| !known.contains(*name)) {
                    bail!(NotFound, "there is no model {}; the models are {}", quote(name), list(&known));
                }
                let mut group = LoadGroup { is_forced: true, ..LoadGroup::default() };
                let own = self.live.iter().filter(|(_, entry)| !entry.is_uploaded).map(|(name, _)| name.clone());
                let names: Vec<Name> = name.map_or_else(|| own.collect(), |name| vec![name]);
                names.iter().for_each(|name| _ = self.load_one(name, &Upload::default(), &mut group));
                let errors: Vec<Error> = group.done.into_values().filter_map(Result::err).collect();
                if errors.is_empty() { Ok(()) } else { Err(Error::all(errors)) }
            }
        }
    }

    fn maintain(&mut self, is_settling: bool) -> Duration {
        let interval = self.poll_interval().unwrap_or(Duration::MAX);
        if is_settling { interval.min(self.source.settle.max(SHORTEST_WAIT)) } else { interval }
    }
}

impl RepositorySource {
    pub fn new(source: Arc<Source>, runtime: Arc<Runtime>, base: Spec, gpus: u32) -> Self {
        let base = Spec { default_service: source.default_model.clone(), ..base };
        Self {
            source,
            runtime,
            base,
            gpus,
            live: BTreeMap::new(),
            dependencies: BTreeSet::new(),
            tried: BTreeMap::new(),
            present: BTreeSet::new(),
            loaded_files: BTreeMap::new(),
            volumes: Volumes::default(),
            is_starting: true,
        }
    }

    /// Loads the models that serve from the start.
    pub fn start(&mut self) -> Result<(), Vec<Error>> {
        let listings = self.source.listings().map_err(|error| vec![error])?;
        self.volumes.unreachable(&listings);
        let all: BTreeSet<Name> = listings.into_iter().flat_map(|listing| listing.names).collect();
        if let Some(name) = self.source.default_model.as_ref().filter(|name| !all.contains(*name)) {
            return Err(vec![error!(
                Config,
                "--default_model {name:?} is not in the repository, which has {}",
                list(&all)
            )]);
        }
        if all.is_empty() {
            tracing::warn!("{NO_MODELS}");
        }
        let mut group = LoadGroup::default();
        for name in self.source.chosen.clone().unwrap_or_else(|| all.into_iter().collect()) {
            _ = self.load_one(&name, &Upload::default(), &mut group);
            self.dependencies.remove(&name);
        }
        let mut errors: Vec<Error> = group.done.into_values().filter_map(Result::err).collect();
        if !errors.is_empty() && self.source.exits_on_error {
            if !self.live.is_empty() {
                let loaded = list(self.live.keys().take(50));
                errors.push(error!(
                    Config,
                    "not every model loaded; to serve those that did ({loaded}), add --exit-on-error=false"
                ));
            }
            return Err(errors);
        }
        // The default service is fixed now, so that a model that comes later cannot take over another's clients.
        let mut top_level =
            self.live.keys().filter(|name| self.live.values().all(|entry| !entry.members.contains(*name)));
        let only = top_level.next().filter(|_| top_level.next().is_none() && errors.is_empty()).cloned();
        self.base.default_service = self.base.default_service.take().or(only);
        self.is_starting = false;
        self.publish(self.live.clone()).map_err(|error| vec![error])
    }

    fn poll_interval(&self) -> Option<Duration> {
        if let Mode::Poll(interval) = self.source.mode { Some(interval) } else { None }
    }

    /// Returns how long a model must settle. It is longer if only the graph, or only the weights, have changed.
    fn settle_time(&self, name: &Name) -> Duration {
        let now = self.live.get(name).map(|entry| fingerprints(&entry.models)).unwrap_or_default();
        let pairs = now.iter().zip(self.loaded_files.get(name).into_iter().flatten());
        pairs.fold(self.source.settle, |time, (now, then)| now.settle_time(Some(then), time))
    }

    /// Tries the failed ensembles again, since the member that one of them lacked may have come.
    fn retry_ensembles(&mut self, settling: &BTreeSet<Name>) {
        let is_ensemble = |name: &Name| {
            self.source
                .read(name, &Upload::default(), self.gpus, &mut Vec::new())
                .is_ok_and(|entry| !entry.members.is_empty())
        };
        let waiting = self.tried.keys().filter(|name| self.has_failed(name) && !settling.contains(*name));
        let waiting: BTreeSet<Name> = waiting.filter(|name| is_ensemble(name)).cloned().collect();
        let mut group = LoadGroup { open: Some(waiting.clone()), ..LoadGroup::default() };
        waiting.iter().for_each(|name| _ = self.load_one(name, &Upload::default(), &mut group));
    }

    /// Returns `name` and the models that live ensembles tie to it.
    fn linked(&self, name: &Name) -> BTreeSet<Name> {
        let mut linked = BTreeSet::from([name.clone()]);
        loop {
            let count = linked.len();
            for (other, entry) in &self.live {
                if linked.contains(other) || !entry.members.is_disjoint(&linked) {
                    linked.extend(entry.members.iter().chain([other]).cloned());
                }
            }
            if linked.len() == count {
                return linked;
            }
        }
    }

    fn has_failed(&self, name: &str) -> bool {
        self.runtime.load_states.get(name).failure.is_some()
    }

    /// Returns `name`, the ensembles that need it and, if asked, the members that nothing else needs.
    fn unloaded_with(&self, name: Name, with_members: bool) -> BTreeSet<Name> {
        let mut to_unload = BTreeSet::from([name]);
        loop {
            let is_called_by = |name: &Name, is_unloading: bool| {
                self.live
                    .iter()
                    .any(|(other, entry)| to_unload.contains(other) == is_unloading && entry.members.contains(name))
            };
            let is_spare = |name| {
                with_members
                    && self.dependencies.contains(name)
                    && is_called_by(name, true)
                    && !is_called_by(name, false)
            };
            let mut state = self.live.iter().filter(|(name, _)| !to_unload.contains(*name));
            match state.find(|(name, entry)| !entry.members.is_disjoint(&to_unload) || is_spare(name)) {
                Some((name, _)) => to_unload.insert(name.clone()),
                None => return to_unload,
            };
        }
    }

    fn unload(&mut self, names: &BTreeSet<Name>) -> Result<()> {
        if names.is_empty() {
            return Ok(());
        }
        let (gone, kept): (BTreeMap<_, _>, _) =
            self.live.clone().into_iter().partition(|(name, _)| names.contains(name));
        if !gone.is_empty() {
            self.publish(kept)?;
        }
        for name in names {
            self.runtime.load_states.edit(name, |state| {
                state.unloaded.extend(gone.get(name).map(versions).unwrap_or_default());
                state.failure = None;
            });
            self.dependencies.remove(name);
            self.loaded_files.remove(name);
        }
        gone.keys().for_each(|model| tracing::info!(%model, "unloaded"));
        Ok(())
    }

    fn load_one(&mut self, name: &Name, upload: &Upload, group: &mut LoadGroup) -> Result<()> {
        group.done.get(name).cloned().unwrap_or_else(|| self.load_together(vec![name.clone()], upload, group))
    }

    /// Loads `names` so that all go live at one moment, or none does. `upload` belongs to the first of them.
    fn load_together(&mut self, mut names: Vec<Name>, upload: &Upload, group: &mut LoadGroup) -> Result<()> {
        let mut attempts = Vec::new();
        let mut entries = Vec::new();
        let mut errors = Vec::new();
        while let Some(name) = names.get(attempts.len()).cloned() {
            group.done.insert(name.clone(), Err(error!(Config, "it leads back to this ensemble; remove the circle")));
            let stamp = self.source.stamp(&name);
            let entry =
                if attempts.is_empty() { self.read(&name, upload) } else { self.read(&name, &Upload::default()) };
            // Loading an ensemble on request also reloads its live members, except those that a client uploaded.
            let is_asked = |member: &&Name| {
                let is_own = self.live.get(*member).is_some_and(|live| !live.is_uploaded);
                is_own && group.open.is_none() && !group.done.contains_key(*member) && !names.contains(member)
            };
            names.extend(entry.iter().flat_map(|entry| &entry.members).filter(is_asked).cloned().collect::<Vec<_>>());
            let wanted = entry.as_ref().map(versions).unwrap_or_default();
            self.runtime.load_states.edit(&name, |state| state.loading = wanted.clone());
            attempts.push(Attempt { before: self.live.get(&name).map(versions), wanted, stamp, name: name.clone() });
            entry.map_or_else(|error| errors.push(error), |entry| entries.push((name, entry)));
        }
        let outcome = if errors.is_empty() { self.install(entries, group) } else { Err(Error::all(errors)) };
        for attempt in attempts {
            group.done.insert(attempt.name.clone(), outcome.clone());
            self.record(attempt, outcome.as_ref().err());
        }
        outcome
    }

    fn read(&self, name: &Name, upload: &Upload) -> Result<Entry> {
        let mut notices = Vec::new();
        let entry = self.source.read(name, upload, self.gpus, &mut notices);
        notices.iter().for_each(|notice| tracing::warn!("{notice}"));
        let had_config = self.poll_interval().is_some() && self.live.get(name).is_some_and(|live| live.has_config);
        if had_config && entry.as_ref().is_ok_and(|entry| !entry.has_config) {
            bail!(
                Config,
                "the config.pbtxt of {name:?} is gone or empty; put it back, or restart to serve without one"
            );
        }
        entry
    }

    /// Loads any members that `entries` lack, and then publishes the entries together.
    fn install(&mut self, mut entries: Vec<(Name, Entry)>, group: &mut LoadGroup) -> Result<()> {
        for (name, entry) in &mut entries {
            for member in &entry.members {
                if self.live.contains_key(member) || group.open.as_ref().is_some_and(|open| !open.contains(member)) {
                    continue;
                }
                if let Err(cause) = self.load_one(member, &Upload::default(), group) {
                    let reason = cause.message.lines().next().unwrap_or_default();
                    bail!(Config, "the ensemble {name:?} needs {member:?}, which did not load: {reason}");
                }
                self.dependencies.insert(member.clone());
            }
            entry.models.iter_mut().filter(|_| group.is_forced).for_each(|model| model.revision = fastrand::u64(..));
        }
        let mut all = self.live.clone();
        all.extend(entries.iter().map(|(name, entry)| (name.clone(), Entry { _files: None, ..entry.clone() })));
        let polled = entries.iter().filter(|_| self.poll_interval().is_some());
        let files: Vec<_> = polled.map(|(name, entry)| (name.clone(), fingerprints(&entry.models))).collect();
        self.publish(all)?;
        self.loaded_files.extend(files);
        entries.iter().try_for_each(|(name, _)| self.runtime.check_service(name))
    }

    fn record(&mut self, Attempt { name, stamp, before, wanted }: Attempt, error: Option<&Error>) {
        // A failed load of a name that is not in the repository is not recorded, since a client may make up any name.
        if wanted.is_empty() && !self.is_starting && self.source.names().is_ok_and(|all| !all.contains(&name)) {
            return;
        }
        self.tried.insert(name.clone(), stamp);
        self.runtime.load_states.edit(&name, |state| {
            let made_unready = state.failure.as_ref().is_some_and(|failure| failure.makes_unready);
            let makes_unready = made_unready || (self.is_starting && self.source.has_strict_readiness);
            state.failure = error.cloned().map(|error| Failure { versions: wanted.clone(), error, makes_unready });
            state.loading.clear();
            if error.is_none() {
                state.unloaded.extend(before.iter().flatten());
                state.unloaded.retain(|version| !wanted.contains(version));
            }
        });
        if let Some(error) = error.filter(|_| !(self.is_starting && self.source.exits_on_error)) {
            let state = if before.is_some() { ", so it serves on as it was" } else { "" };
            tracing::error!(model = %name, "did not load{state}: {error}");
        }
        if !self.is_starting {
            self.runtime.report_reload(&name, error.cloned());
        }
    }

    /// Makes `all` the models that serve. On an error nothing changes.
    fn publish(&mut self, all: BTreeMap<Name, Entry>) -> Result<()> {
        let mut spec = self.base.clone();
        for entry in all.values() {
            spec.models.extend_from_slice(&entry.models);
            spec.services.extend(entry.services.iter().rev().cloned());
        }
        spec.services.sort_by_key(|service| Some(&service.name) != self.base.default_service.as_ref());
        self.runtime.apply(spec).map_err(Error::all)?;
        self.live = all;
        Ok(())
    }
}

fn fingerprints(models: &[ModelSpec]) -> Vec<Fingerprint> {
    models.iter().filter_map(|model| Some(Fingerprint::of(model.path()?, model))).collect()
}

fn versions(entry: &Entry) -> BTreeSet<u64> {
    entry.services.iter().map(|service| service.version).collect()
}
