//! Loads the model with one candidate's settings, as serving would, and measures it under load.

use std::{
    cell::{Cell, RefCell},
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::try_join_all;

use super::{
    candidate::{Candidate, Engine, Precision},
    samples,
};
use crate::{
    base::{
        error::{Error, Report, Result, bail, error},
        metrics::Spent,
        request::RequestContext,
        spec::LEAST_COSINE,
        tensor::{Gather, Signature, Tensor, TensorInfo},
    },
    config::{self, Config, flags::Flags},
    engine::{containment::Stop, user::OpTypes},
    os::threads,
    runtime::repository::Serving,
    scheduler::{Version, drift, made_up_requests},
};

/// Each client of a slow model should get at least this many answers in a trial.
const LEAST_ROUNDS: f64 = 4.0;
const USUAL_CLIENTS: usize = 32;
/// The longest time that the original gets to answer the samples. Those that it has not reached are left out.
const FIRST_PASS: Duration = Duration::from_secs(20);

/// All that the trials share.
pub struct Bench {
    arguments: Vec<String>,
    tokio: tokio::runtime::Runtime,
    /// The folder of the user's samples, as they wrote it.
    pub samples: Option<String>,
    pub signature: Signature,
    /// Whether the model takes any number of rows.
    pub has_rows: bool,
    pub requests: Vec<Vec<Tensor>>,
    /// The answer of the model in FP32 to each request alone.
    expected: Vec<Vec<Tensor>>,
    pub clients: usize,
    pub time: Duration,
}

#[derive(Clone, Copy)]
pub struct Measured {
    pub clients: usize,
    /// Requests a second.
    pub rate: f64,
    /// In seconds.
    pub p99: f64,
    /// The worst of all answers: its cosine to FP32's, and its largest difference as a share of FP32's largest value.
    pub cosine: f64,
    pub share: f64,
}

/// A version, with the runtime that must outlive it.
struct Loaded(Arc<Version>, #[expect(dead_code, reason = "it is only held")] Serving);

fn load(arguments: &[String]) -> Result<Loaded> {
    let mut report = Report::default();
    let flags = Flags::parse(arguments, &mut report);
    let Config { spec, tools, .. } = config::load(&flags, &[], &mut report);
    if !report.errors.is_empty() {
        return Err(Error::all(report.errors));
    }
    let serving = Serving::start((spec, None), tools, OpTypes::default(), None).map_err(Error::all)?;
    let version = serving.runtime.routes().models.values().map(|loaded| loaded.version.clone()).next();
    Ok(Loaded(version.unwrap_or_else(|| Err(error!(Config, "there is no model to tune")))?, serving))
}

async fn infer(version: &Version, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
    version.infer(inputs, &RequestContext::default(), &Spent::default()).await
}

impl Bench {
    /// Loads the model as it is, and takes its answers as the right ones.
    pub fn new(arguments: &[String], flags: &Flags) -> Result<Self> {
        let tokio = tokio::runtime::Builder::new_current_thread().enable_time().build();
        let tokio = tokio.map_err(|cause| error!(Config, "cannot start the clients: {cause}"))?;
        let original = load(arguments)?;
        let signature = original.0.signature().clone();
        if signature.inputs.iter().any(|input| input.lod_levels > 0) {
            bail!(
                Config,
                "the model takes sequences with LoD, which tune cannot make up or read; measure it with a client"
            );
        }
        let has_rows = original.0.batcher().is_some_and(|batcher| batcher.fixed_batch().is_none())
            && signature.inputs.iter().any(TensorInfo::has_variable_rows);
        let run = |inputs: Vec<Tensor>| tokio.block_on(infer(&original.0, inputs));
        let samples = flags.given("samples");
        let mut requests = match samples {
            Some(folder) => samples::read(&flags.resolve(folder), &signature.inputs)?,
            None => made_up_requests(&signature, &mut |inputs: &[Gather], _: Stop| {
                run(inputs.iter().map(Gather::to_tensor).collect())
            })
            .map_err(|cause| cause.about("the model refuses made-up input; give it --samples"))?,
        };
        let started = Instant::now();
        let in_time =
            requests.iter().enumerate().take_while(|(index, _)| *index == 0 || started.elapsed() < FIRST_PASS);
        let answer = |(index, request): (usize, &Vec<Tensor>)| {
            let outputs = run(request.clone()).map_err(|cause| cause.about(format_args!("sample {}", index + 1)))?;
            Ok(outputs.iter().map(Tensor::detached).collect())
        };
        let expected: Vec<_> = in_time.map(answer).collect::<Result<_>>()?;
        requests.truncate(expected.len());
        let time = Duration::from_millis(flags.number("trial_ms") as u64);
        let rounds = time.as_secs_f64() * expected.len() as f64 / started.elapsed().as_secs_f64();
        let usual = ((rounds / LEAST_ROUNDS) as usize).min(USUAL_CLIENTS).max(2 * threads::cores());
        let clients = flags.positive("clients").unwrap_or(usual);
        let samples = samples.map(Into::into);
        Ok(Self { arguments: arguments.into(), tokio, samples, signature, has_rows, requests, expected, clients, time })
    }

    pub fn folder(&self) -> &str {
        self.samples.as_deref().unwrap_or_default()
    }

    /// Loads the model with a candidate's flags as they are printed, and so with every check that serving makes.
    pub fn check(&self, flags: &[String]) -> Result<()> {
        load(&[&self.arguments[..], &[format!("--min_cosine={LEAST_COSINE}")], flags].concat()).map(drop)
    }

    /// Measures a candidate. If its p99 is over `most_p99`, that is done again with half the clients, down to one.
    pub fn measure(&self, candidate: &Candidate, most_p99: Option<f64>) -> Result<Measured> {
        // The table shows how far the answers move, so the load does not have to judge that.
        let loaded =
            load(&[&self.arguments[..], &candidate.flags(self.folder()), &["--min_cosine=0".into()]].concat())?;
        let version = &loaded.0;
        if candidate.engine == Engine::OnnxRuntime && version.engine().starts_with("OpenVINO") {
            bail!(Unsupported, "only OpenVINO reads this model");
        }
        if candidate.precision == Precision::Bf16 && !version.engine().contains("BF16") {
            bail!(Unsupported, "this CPU has no instructions for BF16");
        }
        if candidate.batch > 1 && !version.merges() {
            bail!(Unsupported, "requests would run {}", version.batching());
        }
        // An engine prepares its kernels for each shape that it has not met.
        self.under_load(version, self.clients, self.time / 3)?;
        let mut clients = self.clients;
        loop {
            let measured = self.under_load(version, clients, self.time)?;
            if clients == 1 || most_p99.is_none_or(|most| measured.p99 <= most) {
                return Ok(measured);
            }
            clients /= 2;
        }
    }

    /// Has each of `clients` ask again as soon as it is answered, for about `time`.
    fn under_load(&self, version: &Version, clients: usize, time: Duration) -> Result<Measured> {
        let started = Instant::now();
        let asked = Cell::new(0);
        let latencies = RefCell::new(Vec::new());
        let answers = RefCell::new(vec![None; self.requests.len()]);
        let client = async |_| {
            loop {
                let index = asked.replace(asked.get() + 1) % self.requests.len();
                let sent = Instant::now();
                let outputs = infer(version, self.requests[index].clone()).await?;
                latencies.borrow_mut().push(sent.elapsed().as_secs_f32());
                answers.borrow_mut()[index]
                    .get_or_insert_with(|| outputs.iter().map(Tensor::detached).collect::<Vec<_>>());
                if started.elapsed() >= time {
                    return Ok::<_, Error>(());
                }
            }
        };
        self.tokio.block_on(try_join_all((0..clients).map(client)))?;
        let mut latencies = latencies.into_inner();
        let rate = latencies.len() as f64 / started.elapsed().as_secs_f64();
        latencies.sort_by(f32::total_cmp);
        let p99 = latencies[(latencies.len() * 99).div_ceil(100) - 1].into();
        let mut measured = Measured { clients, rate, p99, cosine: 1.0, share: 0.0 };
        for (answer, expected) in answers.into_inner().iter().zip(&self.expected) {
            let Some(drift) = answer.as_ref().map(|answer| drift::compare(answer, expected, false)) else { continue };
            // Outputs of another shape, or other whole numbers, have no cosine that means anything.
            measured.cosine = measured.cosine.min(if drift.share.is_finite() { drift.cosine } else { 0.0 });
            measured.share = measured.share.max(drift.share);
        }
        Ok(measured)
    }
}
