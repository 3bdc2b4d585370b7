//! Tests with made-up input whether rows may share a batch, for the outputs that the graph leaves in doubt.

use super::{
    rows::{Cut, Rows, Work},
    sample::{MOST_ELEMENTS, REQUESTS, Sampler, deviation, has_nan, single_items},
};
use crate::{
    base::{
        error::{Error, Result},
        spec::BatchSpec,
        tensor::{DType, Signature, Tensor},
    },
    engine::Executor,
};

/// The factor on the tolerance for extreme inputs. They magnify rounding, but rows that interact differ by far more.
pub const EXTREME_SLACK: f64 = 10.0;
const MOST_ITEMS: usize = 1 << 16;

/// A comparison of merged runs with solo runs, on made-up input.
pub struct Probe<'a> {
    pub signature: &'a Signature,
    /// For each output, whether the graph leaves its independence unproven.
    pub unproven: Vec<bool>,
    pub is_low_precision: bool,
}

/// Returns the model's batch limit, or less if a made-up batch of that size would take too much memory.
pub fn largest_batch(spec: &BatchSpec, rows: &Rows, sampler: &Sampler) -> usize {
    let request = sampler.request(REQUESTS - 1).unwrap_or_default();
    let elements: usize = request.iter().map(|input| input.shape().iter().product::<usize>()).sum();
    let affordable = (MOST_ELEMENTS / elements.max(1)).clamp(REQUESTS, MOST_ITEMS);
    rows.fixed.unwrap_or(spec.max_items.unwrap_or(1).min(rows.most()).min(affordable))
}

/// The probe's requests, each with the answer that it gets alone.
struct SoloRuns {
    works: Vec<Work>,
    solos: Vec<Vec<Tensor>>,
}

impl SoloRuns {
    fn run(rows: &Rows, sampler: &Sampler, executor: &mut dyn Executor) -> Result<Self> {
        let works = single_items(rows, (0..REQUESTS).map(|number| sampler.request(number)).collect::<Result<_>>()?);
        let solos =
            works.iter().map(|work| executor.run_whole(&rows.fit(work.inputs.clone()))).collect::<Result<_>>()?;
        Ok(Self { works, solos })
    }

    /// Returns whether the output can reveal mixing. One that is always the same, or always NaN, cannot.
    fn can_reveal_mixing(&self, output: usize) -> bool {
        let all = || self.solos.iter().map(|solo| &solo[output..=output]);
        all().any(|own| !has_nan(own)) && all().any(|own| own[0] != self.solos[0][output])
    }
}

impl Probe<'_> {
    fn unproven_outputs(&self) -> impl Iterator<Item = usize> {
        (0..self.unproven.len()).filter(|&output| self.unproven[output])
    }

    /// Learns the cuts, then tests batches of up to `limit` items. An error says why rows may not share a batch.
    pub fn compare(
        &self,
        rows: &mut Rows,
        sampler: &Sampler,
        limit: usize,
        executor: &mut dyn Executor,
    ) -> Result<(), String> {
        let name = |output: usize| &self.signature.outputs[output].name;
        let plain = SoloRuns::run(rows, sampler, executor).map_err(failed)?;
        if let Some(&output) = self.learn_cuts(rows, &plain).first() {
            return Err(self.without_rows(output));
        }
        // A batch of one has no neighbours to mix with.
        if rows.most() == 1 {
            return Ok(());
        }
        self.check(rows, &plain, limit, 1.0, executor)?;
        // A model may refuse the extreme values, which is not a failure.
        let extreme = SoloRuns::run(rows, &sampler.with_extreme_values(), executor).ok();
        extreme.iter().try_for_each(|round| self.check(rows, round, limit, EXTREME_SLACK, executor))?;
        for sampler in sampler.without_optional_inputs() {
            let round = SoloRuns::run(rows, &sampler, executor).ok();
            if let Some(round) = round.filter(|round| round.works.iter().all(|work| work.items.is_some())) {
                self.check(rows, &round, REQUESTS, 1.0, executor)?;
            }
        }
        match self
            .unproven_outputs()
            .find(|&output| !extreme.iter().chain([&plain]).any(|round| round.can_reveal_mixing(output)))
        {
            Some(output) => Err(format!(
                "all made-up input gives output {:?} the same value or NaN, so the probe shows nothing of it",
                name(output)
            )),
            None => Ok(()),
        }
    }

    /// Finds what the first dimension of each unproven output counts. Returns the outputs for which no cut fits.
    fn learn_cuts(&self, rows: &mut Rows, round: &SoloRuns) -> Vec<usize> {
        let inputs = self.signature.inputs.iter().enumerate();
        let lod_inputs = inputs.filter(|(index, info)| info.lod_levels > 0 && !rows.shared[*index]);
        let by_input = lod_inputs.flat_map(|(index, _)| [Cut::RowsOf(index), Cut::InnerSequencesOf(index)]);
        let candidates: Vec<Cut> = [Cut::Items].into_iter().chain(by_input).collect();
        let mut unexplained = Vec::new();
        for output in self.unproven_outputs().filter(|&output| self.signature.outputs[output].like.is_none()) {
            let explains = |cut: &&Cut| {
                let mut runs = round.works.iter().zip(&round.solos);
                runs.all(|(work, solo)| rows.fixed.or(cut.share(work)) == Some(solo[output].items()))
            };
            match candidates.iter().find(explains) {
                Some(found) => rows.cuts[output] = *found,
                None => unexplained.push(output),
            }
        }
        unexplained
    }

    /// Compares merged runs with the solo runs, within `slack` times the usual tolerance.
    fn check(
        &self,
        rows: &Rows,
        round: &SoloRuns,
        limit: usize,
        slack: f64,
        executor: &mut dyn Executor,
    ) -> Result<(), String> {
        for group in groups(limit, rows.most()) {
            let parts: Vec<&Work> = group.iter().map(|&number| &round.works[number]).collect();
            let merged = rows.run(executor, &parts).map_err(failed)?;
            let merged = merged.ok_or("the rows of its outputs do not follow the rows of the input")?;
            for (answer, &number) in merged.iter().zip(&group) {
                let differs = |&output: &usize| {
                    let differs = |alone: &Tensor| differs(&answer[output], alone, self.is_low_precision, slack);
                    let alone = &round.solos[number][output];
                    // With a fixed batch, the solo run repeats the row in every position, and each position must agree.
                    match rows.fixed.filter(|_| rows.cuts[output] == Cut::Items) {
                        Some(size) => (0..size).any(|place| differs(&alone.slice_items(place..place + 1))),
                        None => differs(alone),
                    }
                };
                if let Some(output) = self.unproven_outputs().find(differs) {
                    let name = &self.signature.outputs[output].name;
                    return Err(format!("output {name:?} of a row changes with the rows beside it"));
                }
            }
        }
        Ok(())
    }

    /// Learns the cuts of a model that the config declares independent, without testing that claim. An error names an
    /// output that cannot be divided among requests.
    ///
    /// An output's declared shape plays no part, since converters write `[1]` even where each input row gives one row.
    pub fn learn_declared(
        &self,
        rows: &mut Rows,
        sampler: Option<&Sampler>,
        warmup: Option<&Vec<Tensor>>,
        mixed: &[bool],
        executor: &mut dyn Executor,
    ) -> Result<(), String> {
        let warmed = |executor: &mut dyn Executor| {
            let solo = executor.run_whole(warmup?).ok()?;
            let work = Some(rows.classify(warmup?.clone())).filter(|work| work.items.is_some())?;
            Some(SoloRuns { works: vec![work], solos: vec![solo] })
        };
        let round =
            sampler.and_then(|sampler| SoloRuns::run(rows, sampler, executor).ok()).or_else(|| warmed(executor));
        let Some(round) = round else { return Ok(()) };
        let mut unexplained = self.learn_cuts(rows, &round);
        // Every request gets the whole of an output that stays the same for other rows and for another batch size.
        let last = &round.works[round.works.len() - 1];
        let uncut = Rows { cuts: vec![Cut::Whole; rows.cuts.len()], ..rows.clone() };
        let pair = (last.items.is_some() && 2 * last.size() <= rows.most()).then(|| uncut.run(executor, &[last, last]));
        let pair = pair.and_then(|answers| answers.ok()?);
        for output in self
            .unproven_outputs()
            .filter(|&output| !mixed[output] && rows.cuts[output] == Cut::Items)
            .collect::<Vec<_>>()
        {
            let first = &round.solos[0][output];
            let is_constant = pair.iter().flatten().chain(&round.solos).all(|answer| answer[output] == *first);
            let has_grown = pair.is_some() && rows.fixed.is_none();
            if is_constant && (has_grown || unexplained.contains(&output)) {
                rows.cuts[output] = Cut::Whole;
                rows.constants.push((output, first.detached()));
                unexplained.retain(|&own| own != output);
            }
        }
        unexplained.first().map_or(Ok(()), |&output| Err(self.without_rows(output)))
    }

    fn without_rows(&self, output: usize) -> String {
        format!("the rows of output {:?} do not follow the rows of the input", self.signature.outputs[output].name)
    }
}

/// Returns the request numbers of each batch to compare: three, five, then twice as many each time, up to `limit`.
fn groups(limit: usize, most: usize) -> impl Iterator<Item = Vec<usize>> {
    let small = [vec![0, 1, 2], vec![4, 3, 2, 1, 0]].map(|group| group.into_iter().take(most).collect());
    let sizes = std::iter::successors(Some(REQUESTS), move |&size| (size < limit).then(|| limit.min(2 * size)));
    let mut random = fastrand::Rng::with_seed(0);
    small.into_iter().chain(sizes.skip(1).map(move |size| (0..size).map(|_| random.usize(..REQUESTS)).collect()))
}

fn failed(error: Error) -> String {
    format!("a probe run failed ({error})")
}

/// Returns whether two answers differ. Floats get `slack` times a tolerance, since rounding depends on the batch size.
pub fn differs(together: &Tensor, alone: &Tensor, is_low_precision: bool, slack: f64) -> bool {
    let tolerance = match alone.dtype() {
        DType::F16 | DType::BF16 => 1e-2,
        DType::F32 | DType::F64 if is_low_precision => 1e-2,
        DType::F32 | DType::F64 => 1e-4,
        _ => 0.0,
    };
    deviation(together, alone) > slack * tolerance
}
