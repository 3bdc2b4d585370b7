//! Holds everything that a request needs, as one immutable value that is swapped whole.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use crate::{
    base::{
        error::{Error, Origin, Report, Result, bail, error, list, quote},
        metrics::ServiceMetrics,
        spec::{DEFAULT_SERVICE, ModelKey, ServiceSpec, Spec, StepSpec},
        tensor::Name,
    },
    graph::{Bindings, Service, cache::Cache, ops::pool::Pool},
    os::reactor::Reactor,
    runtime::model::Model,
    scheduler::Version,
};

const PADDLE_PACKAGE: &str = "baidu.paddle_serving.predictor.general_model.";

/// Removes the package that Paddle's clients put before a service's name.
pub fn unqualified(title: &str) -> &str {
    title.strip_prefix(PADDLE_PACKAGE).unwrap_or(title)
}

#[derive(Clone)]
pub struct Loaded {
    pub model: Arc<Model>,
    /// The live version, or why there is none.
    pub version: Result<Arc<Version>>,
}

impl Loaded {
    /// Returns the live version's generation, or 0 if there is none.
    pub fn generation(&self) -> u64 {
        self.version.as_ref().map_or(0, |version| version.generation)
    }
}

/// The loaded models, and the services that are bound to them.
pub struct Routes {
    pub spec: Arc<Spec>,
    pub models: BTreeMap<ModelKey, Loaded>,
    /// The services in the spec's order, with an error for each that cannot answer.
    pub services: Vec<Result<Arc<Service>>>,
    /// The service for a request that names none, if it can answer.
    pub default: Option<Arc<Service>>,
    /// For each service name, its positions in `services`, highest version first.
    names: Names,
    metrics: BTreeMap<(Name, u64), Arc<ServiceMetrics>>,
    /// The request cache. It is replaced with the routes, so it never holds an answer from another version.
    pub cache: Arc<Cache>,
    pub pool: Arc<Pool>,
    reactor: Arc<Reactor>,
}

type Names = BTreeMap<Name, Vec<usize>>;

/// Binds each service once, and an ensemble's members before it.
struct Binder<'a> {
    routes: &'a Routes,
    before: Option<&'a Routes>,
    bound: Vec<Option<Result<Arc<Service>>>>,
}

impl Binder<'_> {
    fn service(&mut self, position: usize, report: &mut Report) -> Result<Arc<Service>> {
        if let Some(bound) = &self.bound[position] {
            return bound.clone();
        }
        let routes = self.routes;
        let before = self.before;
        let spec = &self.routes.spec.services[position];
        self.bound[position] = Some(Err(error!(Config, "it leads back to this ensemble; remove the circle")));
        let version = |key| {
            let loaded = routes.models.get(key).ok_or_else(|| error!(Config, "there is no {key}"))?;
            Ok((key, loaded.version.clone()?))
        };
        let bound = spec.models().map(version).collect::<Result<BTreeMap<_, _>>>().and_then(|versions| {
            let find = |step: &StepSpec| {
                let locate =
                    |cause| error!(Config, "{}", step.origin.brief(format_args!("model {:?}: {cause}", step.service)));
                let service = self.member(step, report).map_err(locate)?;
                if service.is_decoupled {
                    return Err(locate(error!(
                        Config,
                        "it is decoupled, and a node takes one answer; call it from a Python model"
                    )));
                }
                Ok(service)
            };
            let called: Vec<Arc<Service>> = spec.calls().map(find).collect::<Result<_>>()?;
            let mut of_members = Report::default();
            let bindings = Bindings {
                version: &|key| versions[key].clone(),
                callee: &|name| routes.callee(name),
                called: &|step| called[spec.calls().position(|own| own == step).expect("one of its calls")].clone(),
                member: &mut |step| self.member(step, &mut of_members),
                metrics: routes.metrics[&(spec.name.clone(), spec.version)].clone(),
                cache: routes.cache.clone(),
                pool: &routes.pool,
                reactor: &routes.reactor,
                before: before.and_then(|before| before.versions(&spec.name).next()?.1.as_deref().ok()),
            };
            // An optional service that has once answered is held to every later version, like any other.
            if spec.is_optional && bindings.before.is_none() {
                let mut own = Report::default();
                let service = Service::bind(&routes.spec, position, bindings, &mut own);
                report.notices.extend(own.notices);
                if own.errors.is_empty() {
                    return service.map(Arc::new);
                }
                let cause = Error::all(own.errors);
                report.notice(
                    &Origin::CommandLine,
                    format!("only raw tensors are served, since the task does not fit: {cause}"),
                );
                return Err(cause);
            }
            let service = Service::bind(&routes.spec, position, bindings, report);
            report.errors.extend(of_members.errors);
            report.notices.extend(of_members.notices);
            service.map(Arc::new)
        });
        let bound = bound.map_err(|cause| error!(Unavailable, "service {:?} cannot answer: {cause}", spec.name));
        self.bound[position].insert(bound).clone()
    }

    fn member(&mut self, step: &StepSpec, report: &mut Report) -> Result<Arc<Service>> {
        let routes = self.routes;
        let name = &step.service;
        let is_wanted =
            |&position: &usize| step.version.is_none_or(|number| routes.spec.services[position].version == number);
        match (routes.positions(name).iter().copied().find(is_wanted), step.version) {
            (Some(position), _) => self.service(position, report),
            (None, Some(number)) if !routes.positions(name).is_empty() => {
                bail!(
                    Config,
                    "its version {number} is not loaded; change `model_version` here, or its `version_policy`"
                )
            }
            (None, _) => bail!(Config, "no model of that name is loaded"),
        }
    }
}

impl Routes {
    /// Binds the spec's services, keeping their metrics from `before`. If `report` gets errors, do not publish the
    /// result.
    pub fn bind(
        spec: Arc<Spec>,
        models: BTreeMap<ModelKey, Loaded>,
        before: Option<&Self>,
        report: &mut Report,
    ) -> Self {
        let mut names = Names::new();
        let mut metrics = BTreeMap::new();
        for (position, service) in spec.services.iter().enumerate() {
            names.entry(service.name.clone()).or_default().push(position);
            let key = (service.name.clone(), service.version);
            let kept = before.and_then(|before| before.metrics.get(&key)).cloned();
            metrics.insert(key, kept.unwrap_or_default());
        }
        names.values_mut().for_each(|all| all.sort_by_key(|&position| Reverse(spec.services[position].version)));
        let count = spec.services.len();
        let cache = Arc::new(Cache::new(spec.cache_bytes));
        let kept = before.map(|before| before.pool.clone()).filter(|pool| pool.spec == spec.image_pool);
        let pool = kept.unwrap_or_else(|| Arc::new(Pool::new(spec.image_pool)));
        let reactor = before.map(|before| before.reactor.clone()).unwrap_or_default();
        let routes = Self { spec, models, services: Vec::new(), default: None, names, metrics, cache, pool, reactor };
        let mut binder = Binder { routes: &routes, before, bound: vec![None; count] };
        let services = (0..count).map(|position| binder.service(position, report)).collect();
        let routes = Self { services, ..routes };
        Self { default: routes.service(DEFAULT_SERVICE).ok().cloned(), ..routes }
    }

    /// Returns the version that an op gets if it calls the model of this name.
    fn callee(&self, name: &str) -> Result<Arc<Version>> {
        let is_model = |loaded: &&Loaded| !loaded.model.spec.is_op();
        let Some(loaded) = self.highest_model(name).filter(is_model) else {
            let known = list(self.models.values().filter(is_model).map(|loaded| &loaded.model.spec.key.name));
            bail!(
                Config,
                "that would not be among the models, which are: {known}; load it before the op, and unload it after"
            );
        };
        loaded.version.clone()
    }

    pub fn empty() -> Self {
        Self::bind(Arc::default(), BTreeMap::new(), None, &mut Report::default())
    }

    /// Returns the model of this name that has the highest version number.
    pub fn highest_model(&self, name: &str) -> Option<&Loaded> {
        let key = |version| ModelKey { name: name.into(), version };
        self.models.range(key(0)..=key(u64::MAX)).next_back().map(|each| each.1)
    }

    pub fn live_versions(&self) -> impl Iterator<Item = &Version> {
        self.models.values().filter_map(|loaded| loaded.version.as_deref().ok())
    }

    fn positions(&self, name: &str) -> &[usize] {
        self.names.get(name).map_or(&[], Vec::as_slice)
    }

    /// Returns the services of exactly this name, the highest version first.
    pub fn versions(&self, name: &str) -> impl Iterator<Item = (&ServiceSpec, &Result<Arc<Service>>)> + use<'_> {
        self.positions(name).iter().map(|&position| (&self.spec.services[position], &self.services[position]))
    }

    pub fn all(&self) -> impl Iterator<Item = (&ServiceSpec, &Result<Arc<Service>>)> {
        self.spec.services.iter().zip(&self.services)
    }

    /// Returns `NAME` for the highest version of a name, and `NAME:VERSION` for the others.
    pub fn title(&self, name: &Name, version: u64) -> Name {
        let is_older = self.versions(name).next().is_some_and(|(highest, _)| highest.version > version);
        if is_older { format!("{name}:{version}").into() } else { name.clone() }
    }

    /// Returns the service with this [`title`](Self::title), which may be qualified by a package.
    pub fn service(&self, title: &str) -> Result<&Arc<Service>> {
        let title = unqualified(title);
        let find = |title: &str| {
            let default = || self.spec.default_service.as_ref().filter(|_| title == DEFAULT_SERVICE);
            let numbered = || {
                let (name, number) = title.rsplit_once(':')?;
                self.versions(name).find(|(spec, _)| Ok(spec.version) == number.parse())
            };
            self.versions(title).next().or_else(|| self.versions(default()?).next()).or_else(numbered)
        };
        let in_package = |name| find(name).filter(|(spec, _)| !spec.is_hosted || name == DEFAULT_SERVICE);
        let unqualified = || title.match_indices('.').find_map(|(dot, _)| in_package(&title[dot + 1..]));
        let Some((_, service)) = find(title).or_else(unqualified) else {
            let listed = self.spec.services.iter().filter(|service| !service.is_implied);
            let known = list(listed.take(50).map(|service| self.title(&service.name, service.version)));
            if title.ends_with(DEFAULT_SERVICE) && self.spec.default_service.is_none() {
                bail!(NoService, "there is no default service; set --default_model, or name one of: {known}");
            }
            bail!(NoService, "there is no service {}; the services are {known}", quote(title));
        };
        service.as_ref().map_err(Clone::clone)
    }

    /// Fails unless every model can answer. An ensemble that has lost a member does not make the server unready.
    pub fn readiness(&self) -> Result<()> {
        let mut services = self.all().filter(|(spec, _)| spec.ensemble.is_none() && !spec.is_optional);
        services.try_for_each(|(_, service)| service.as_ref().map(drop).map_err(Clone::clone))?;
        self.live_versions().try_for_each(Version::readiness)
    }
}
