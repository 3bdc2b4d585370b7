//! Tests, with seeded random requests and a fake engine, that each request gets the answer that it would get alone.

use std::{
    pin::pin,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
    task::{Context, Wake, Waker},
    thread,
    time::{Duration, Instant},
};

use fastrand::Rng;
use futures_util::{FutureExt, future::join_all};
use parking_lot::Mutex;

use super::{Batcher, MergedRows, trial::TrialPlan};
use crate::{
    base::{
        error::{Kind, Result, bail},
        metrics::{ModelMetrics, Spent},
        request::RequestContext,
        spec::BatchSpec,
        tensor::{DType, Gather, Lod, Signature, Tensor, TensorInfo},
        trace::{OpenSpan, SpanQueue},
    },
    engine::{
        Engine, Executor,
        containment::{NEVER, Stop, Supervisor},
    },
    os::thread_pool::ThreadPool,
};

static POOL: LazyLock<ThreadPool> = LazyLock::new(|| ThreadPool::start().unwrap());
static SUPERVISOR: LazyLock<Arc<Supervisor>> = LazyLock::new(|| Supervisor::new(Default::default(), &POOL.spawner));
static USUAL: LazyLock<RequestContext> = LazyLock::new(RequestContext::default);
static SPENT: LazyLock<Spent> = LazyLock::new(Spent::default);

const POISON: f64 = 666.0;
const PANIC: f64 = 667.0;
/// A batch with this value gives one row too few, as a detector might.
const VANISH: f64 = 668.0;

/// A fake engine. It takes `x` [n, width], `scale` [1] and, with LoD levels, `words` [rows, 1]. It gives each row's
/// scaled sum and its negation. With LoD it also gives each word plus its row's first value, both without and with
/// offsets.
struct FakeEngine {
    signature: Signature,
    fixed: Option<usize>,
    runs: AtomicUsize,
    broken: AtomicBool,
    /// A test holds this lock to keep the engine busy.
    gate: Mutex<()>,
    /// The `x` of each run.
    seen: Mutex<Vec<Tensor>>,
}

fn fake_engine(fixed: Option<usize>, lod_levels: usize) -> Arc<FakeEngine> {
    let info = |name: &str, dims: &[Option<usize>], lod_levels| TensorInfo {
        lod_levels,
        ..TensorInfo::new(name, DType::F32, Some(dims.into()))
    };
    let mut signature = Signature {
        inputs: vec![info("x", &[fixed, None], 0), info("scale", &[Some(1)], 0)],
        outputs: vec![info("sum", &[fixed, Some(1)], 0), info("negated", &[fixed, None], 0)],
    };
    if lod_levels > 0 {
        signature.inputs.push(info("words", &[None, Some(1)], lod_levels));
        signature.outputs.extend([info("tags", &[None, Some(1)], 0), info("phrases", &[None, Some(1)], lod_levels)]);
    }
    Arc::new(FakeEngine {
        signature,
        fixed,
        runs: 0.into(),
        broken: false.into(),
        gate: Mutex::default(),
        seen: Mutex::default(),
    })
}

fn compute(inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let x: Vec<f64> = inputs[0].values().collect();
    let shape = inputs[0].shape();
    if x.contains(&POISON) {
        bail!(Engine, "poison");
    }
    if x.contains(&PANIC) {
        std::panic::resume_unwind(Box::new("planted panic"));
    }
    let scale = inputs[1].values().next().unwrap();
    let kept = x.chunks(shape[1]).filter(|row| !row.contains(&VANISH));
    let sums: Vec<f64> = kept.map(|row| row.iter().sum::<f64>() * scale).collect();
    let mut outputs = vec![
        Tensor::from_values(DType::F32, &[sums.len(), 1], sums),
        Tensor::from_values(DType::F32, shape, x.iter().map(|value| -value)),
    ];
    if let Some(words) = inputs.get(2) {
        let tagged = |item: usize| {
            words.slice_items(item..item + 1).values().map(|word| word + x[item * shape[1]]).collect::<Vec<_>>()
        };
        let tags = Tensor::from_values(DType::F32, words.shape(), (0..words.items()).flat_map(tagged));
        outputs.extend([tags.clone(), tags.with_lod(words.lod().clone())?]);
    }
    Ok(outputs)
}

impl Engine for FakeEngine {
    fn describe(&self) -> String {
        "double".into()
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn traits(&self) -> crate::engine::Traits {
        crate::engine::Traits { time_follows_shape: true, ..Default::default() }
    }

    fn executor(self: Arc<Self>, _: usize) -> Result<Box<dyn Executor>> {
        Ok(Box::new(self))
    }
}

impl Executor for Arc<FakeEngine> {
    fn run(&mut self, inputs: &[Gather], _: Stop) -> Result<Vec<Tensor>> {
        let engine = self;
        let inputs: Vec<Tensor> = inputs.iter().map(Gather::to_tensor).collect();
        engine.runs.fetch_add(1, Relaxed);
        drop(engine.gate.lock());
        engine.seen.lock().push(inputs[0].clone());
        thread::sleep(Duration::from_micros(60));
        if engine.broken.load(Relaxed) || engine.fixed.is_some_and(|size| size != inputs[0].rows()) {
            bail!(Engine, "refused");
        }
        compute(&inputs)
    }
}

fn spec() -> BatchSpec {
    BatchSpec {
        threads: 1,
        max_items: Some(32),
        split: true,
        overrun: false,
        delay: Duration::ZERO,
        max_queue: 1024,
        independent: None,
        shared_inputs: vec!["scale".into()],
        pad: Vec::new(),
        buckets: Vec::new(),
        ..BatchSpec::default()
    }
}

fn start(engine: &Arc<FakeEngine>, spec: &BatchSpec) -> (Batcher, Arc<ModelMetrics>) {
    let metrics = Arc::<ModelMetrics>::default();
    (
        Batcher::start(&"test".into(), engine.clone(), spec, TrialPlan::default(), metrics.clone(), &SUPERVISOR, NEVER)
            .unwrap(),
        metrics,
    )
}

fn block_on<F: Future>(future: F) -> F::Output {
    let tokio = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    tokio.block_on(async { tokio::time::timeout(Duration::from_secs(60), future).await.expect("a request was lost") })
}

fn random_request(random: &mut Rng, lod_levels: usize, specials: &[f64]) -> Vec<Tensor> {
    let items = if random.bool() { 1 } else { random.usize(1..14) };
    let width = random.usize(1..5);
    let mut x: Vec<f64> = (0..items * width).map(|_| random.i32(-99..100).into()).collect();
    if random.u8(..10) == 0 {
        x[random.usize(..items * width)] = random.choice(specials).copied().unwrap();
    }
    let mut inputs = vec![
        Tensor::from_values(DType::F32, &[items, width], x),
        Tensor::from_values(DType::F32, &[1], [random.u8(1..3).into()]),
    ];
    let mut levels = Vec::new();
    let mut count = items;
    for _ in 0..lod_levels {
        let mut level = vec![0];
        (0..count).for_each(|index| level.push(level[index] + random.usize(0..4)));
        count = level[count];
        levels.push(level);
    }
    let words = Tensor::from_values(DType::F32, &[count, 1], (0..count).map(|_| random.u16(..).into()));
    inputs.extend((lod_levels > 0).then(|| words.with_lod(Lod::new(levels)).unwrap()));
    inputs
}

#[test]
fn every_answer_equals_the_solo_answer() {
    let mut requests = 0;
    let mut runs = 0;
    let mut reruns = 0;
    for seed in 0..300 {
        let mut random = Rng::with_seed(seed);
        let fixed = (random.u8(..4) == 0).then(|| random.usize(1..7));
        let lod_levels = if fixed.is_some() { 0 } else { random.usize(0..3) };
        let spec = BatchSpec {
            threads: random.usize(1..4),
            max_items: (random.u8(..8) > 0).then(|| random.usize(1..20)),
            split: random.bool(),
            overrun: random.bool(),
            delay: Duration::from_micros(random.u64(..2) * 300),
            pad: random.bool().then(|| ("x".into(), 0.0)).into_iter().collect(),
            buckets: random.bool().then_some(2).into_iter().collect(),
            ..spec()
        };
        let (batcher, metrics) = start(&fake_engine(fixed, lod_levels), &spec);
        assert_eq!(
            batcher.unmerged().is_some(),
            spec.max_items.is_none() && fixed.is_none(),
            "seed {seed}: {:?}",
            batcher.unmerged()
        );
        let specials = if fixed.is_none() && seed % 3 == 0 { &[POISON, PANIC, VANISH][..] } else { &[POISON, PANIC] };
        let call = |_| {
            let inputs = random_request(&mut random, lod_levels, specials);
            let cancels = random.u8(..8) == 0;
            let expected = crate::base::error::catch_panic(|| compute(&inputs));
            let answer = batcher.infer(inputs, &USUAL, &SPENT);
            async move {
                if let Some(answer) = if cancels { answer.now_or_never() } else { Some(answer.await) } {
                    assert_eq!(answer, expected, "seed {seed}");
                }
            }
        };
        block_on(join_all((0..40).map(call)));
        assert_eq!(batcher.queued(), 0, "seed {seed}");
        requests += 40;
        runs += metrics.runs.count.get();
        reruns += metrics.reruns.get();
    }
    assert!(reruns > requests / 50 && runs > requests / 4, "too little was exercised: {runs} runs, {reruns} reruns");
}

fn row(value: f64) -> Vec<Tensor> {
    vec![Tensor::from_values(DType::F32, &[1, 1], [value]), Tensor::from_values(DType::F32, &[1], [1.0])]
}

/// Polls the request once, which queues it.
fn queued(batcher: &Batcher, value: f64, context: RequestContext) -> impl Future<Output = Result<Vec<Tensor>>> {
    let answer = async move { batcher.infer(row(value), &context, &SPENT).await }.shared();
    _ = answer.clone().now_or_never();
    answer
}

#[test]
fn a_broken_engine_costs_two_runs_a_batch_and_can_recover() {
    let engine = fake_engine(None, 0);
    let (batcher, _) = start(&engine, &BatchSpec { delay: Duration::from_secs(30), ..spec() });
    engine.broken.store(true, Relaxed);
    engine.runs.store(0, Relaxed);
    let answers = block_on(join_all((0..32).map(|value| batcher.infer(row(value.into()), &USUAL, &SPENT))));
    assert!(answers.iter().all(|answer| answer.as_ref().is_err_and(|error| error.kind == Kind::EngineBroken)));
    assert_eq!((engine.runs.load(Relaxed), batcher.is_broken()), (2, true));
    engine.broken.store(false, Relaxed);
    // The answers leave before their thread gives its executor back, and a retry needs one.
    while batcher.dispatcher.queue.try_permit().is_none() {
        thread::yield_now();
    }
    batcher.retry_if_broken();
    assert!(!batcher.is_broken());
}

#[test]
fn the_queue_orders_by_priority_and_the_engine_never_sees_the_late_the_gone_or_the_refused() {
    let engine = fake_engine(None, 0);
    let (batcher, _) = start(&engine, &BatchSpec { max_items: None, max_queue: 4, ..spec() });
    engine.seen.lock().clear();
    engine.runs.store(0, Relaxed);
    let gate = engine.gate.lock();
    let running = queued(&batcher, 1.0, RequestContext::default());
    while engine.runs.load(Relaxed) == 0 {
        thread::yield_now();
    }
    drop(queued(&batcher, 2.0, RequestContext::default()));
    let plain = queued(&batcher, 3.0, RequestContext::default());
    let late = queued(&batcher, 4.0, RequestContext { deadline: Some(Instant::now()), ..RequestContext::default() });
    let urgent =
        [5.0, 6.0].map(|value| queued(&batcher, value, RequestContext { priority: 1, ..RequestContext::default() }));
    let refused = queued(&batcher, 7.0, RequestContext::default());
    drop(gate);
    let answers = block_on(join_all([running, plain, late, refused].into_iter().chain(urgent)));
    let kinds: Vec<_> = answers.into_iter().map(|answer| answer.err().map(|error| error.kind)).collect();
    assert_eq!(kinds, [None, None, Some(Kind::DeadlineExceeded), Some(Kind::Overloaded), None, None]);
    assert_eq!(engine.seen.lock().iter().flat_map(Tensor::values).collect::<Vec<_>>(), [1.0, 5.0, 6.0, 3.0]);
}

#[test]
fn a_request_has_the_same_spans_whether_it_runs_in_place_or_from_the_queue() {
    let (batcher, _) = start(&fake_engine(None, 0), &BatchSpec { max_items: None, ..spec() });
    for lends_thread in [false, true] {
        let queue = Arc::new(SpanQueue::new(3, 3));
        let root = OpenSpan::root(queue.clone(), None, "", "request", Instant::now());
        let context = RequestContext { span: Some(root.context().clone()), lends_thread, ..RequestContext::default() };
        block_on(batcher.infer(row(1.0), &context, &SPENT)).unwrap();
        let spans = queue.next_batch(Duration::from_secs(60)).unwrap();
        assert!(spans.iter().map(|span| span.name.as_str()).eq(["queue", "engine", "batch"]));
        assert_eq!(spans[1].parent, Some(spans[2].id));
        assert_eq!(spans[2].attributes.contains(&("oarlock.batch.reason", "in_place".into())), lends_thread);
    }
}

#[test]
fn the_next_version_warms_up_on_the_shapes_of_recent_requests_but_not_their_values() {
    let (live, _) = start(&fake_engine(None, 0), &spec());
    let request = vec![Tensor::from_values(DType::F32, &[3, 11], [77.0; 33]), row(0.0).remove(1)];
    block_on(live.infer(request, &USUAL, &SPENT)).unwrap();

    let next = fake_engine(None, 0);
    let trial_plan = TrialPlan { recent: live.recent_shapes(), ..TrialPlan::default() };
    Batcher::start(&"test".into(), next.clone(), &spec(), trial_plan, Arc::default(), &SUPERVISOR, NEVER).unwrap();
    let last = next.seen.lock().pop().unwrap();
    assert!(last.shape() == [3, 11] && last.values().all(|value| value != 77.0));
}

/// If it were not, the caller's next request would find every device busy, and could queue behind a long run.
#[test]
fn an_executor_is_idle_again_before_its_answer_leaves() {
    struct Witness(Arc<MergedRows>, mpsc::Sender<bool>);
    impl Wake for Witness {
        fn wake(self: Arc<Self>) {
            self.1.send(self.0.executors.is_idle(0)).unwrap();
        }
    }

    let engine = fake_engine(None, 0);
    let (batcher, _) = start(&engine, &spec());
    let (sender, was_idle) = mpsc::channel();
    let waker = Waker::from(Arc::new(Witness(batcher.dispatcher.scheduler.clone(), sender)));
    let gate = engine.gate.lock();
    let mut answer = pin!(batcher.infer(row(1.0), &USUAL, &SPENT));
    assert!(answer.poll_unpin(&mut Context::from_waker(&waker)).is_pending());
    drop(gate);
    assert_eq!(was_idle.recv_timeout(Duration::from_secs(60)), Ok(true));
}
