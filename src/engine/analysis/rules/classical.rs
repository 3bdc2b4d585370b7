//! Holds the rules for trees, linear models, support vector machines and the feature steps of scikit-learn.

use super::{
    super::{
        onnx::MOST_ENTRIES,
        size::Size,
        step::{ACROSS_ROWS, LOST_SHAPE, Outcome, Step, Stop, UNUSUAL, inner_axis, one, ranked},
    },
    ML, ONNX,
    Rule::Pure,
    Table,
};

pub const RULES: Table = &[
    (ML, "TreeEnsembleClassifier LinearClassifier SVMClassifier", Pure(classifier)),
    (ML, "TreeEnsemble TreeEnsembleRegressor LinearRegressor SVMRegressor", Pure(regressor)),
    (ML, "Imputer Normalizer Scaler ZipMap", Pure(features)),
    (ML, "FeatureVectorizer", Pure(vectoriser)),
    (ML, "OneHotEncoder", Pure(one_hot_encoder)),
    (ML, "ArrayFeatureExtractor", Pure(extractor)),
    (ONNX, "TfIdfVectorizer", Pure(vectoriser)),
    (ONNX, "StringNormalizer", Pure(string_normaliser)),
];

/// Takes a matrix with a row for each sample. These operators read a vector as one sample, which would mix its rows.
fn table(step: &Step, input: usize) -> Outcome<[Size; 2]> {
    let dims = step.batched(input, 0)?;
    if dims.len() == 1 { Err(ACROSS_ROWS) } else { ranked(dims) }
}

fn classifier(step: &Step) -> Outcome {
    // With PROBIT and two classes, ONNX Runtime packs all rows' scores into the first rows of the output.
    if step.text("post_transform") == b"PROBIT" && step.node.operator == "LinearClassifier" {
        return Err(Stop::Mixed("puts one row's score in another's place"));
    }
    let [samples, _] = table(step, 0)?;
    Ok(vec![vec![samples.clone()].into(), vec![samples, step.some_size()].into()])
}

fn regressor(step: &Step) -> Outcome {
    let [samples, _] = table(step, 0)?;
    let targets = match &*step.node.operator {
        "SVMRegressor" => Some(1),
        "LinearRegressor" => Some(step.int("targets", 1)),
        _ => step.attribute("n_targets").map(|own| own.int),
    };
    one(vec![samples, targets.map_or_else(|| step.some_size(), Size::from)])
}

/// Handles operators that keep a matrix's shape. `ZipMap` is one, since each sample's map is served as a row.
fn features(step: &Step) -> Outcome {
    one(table(step, 0)?.to_vec())
}

fn vectoriser(step: &Step) -> Outcome {
    let [samples, _] = table(step, 0)?;
    (1..step.input_count()).try_for_each(|input| table(step, input).map(drop))?;
    let width =
        step.ints("inputdimensions").and_then(|all| all.iter().try_fold(0_i64, |sum, &each| sum.checked_add(each)));
    let is_whole = step.ints("inputdimensions").is_some_and(|all| all.len() == step.input_count());
    one(vec![samples, width.filter(|_| is_whole).map_or_else(|| step.some_size(), Size::from)])
}

fn one_hot_encoder(step: &Step) -> Outcome {
    let count = |name| step.attribute(name).map_or(0, |own| own.ints.len().max(own.texts.len()));
    let categories = count("cats_int64s").max(count("cats_strings"));
    let is_whole = categories < MOST_ENTRIES;
    one([step.data(0)?, vec![if is_whole { (categories as i64).into() } else { step.some_size() }]].concat())
}

/// Handles `ArrayFeatureExtractor`, which picks along the last axis by flattened indices. A vector is one sample.
fn extractor(step: &Step) -> Outcome {
    let mut dims = step.data(0)?;
    inner_axis(-1, &dims)?;
    dims.pop();
    let indices = step.data(1)?;
    let count = Size::product(&indices).ok_or(LOST_SHAPE)?;
    let picks = step.peek(1)?;
    if let Some(axis) = picks.row_axis() {
        step.lay_out(count.clone(), Size::product(indices[..axis].iter().chain([&picks.outer])).ok_or(UNUSUAL)?);
    }
    one([if dims.is_empty() { vec![1.into()] } else { dims }, vec![count]].concat())
}

fn string_normaliser(step: &Step) -> Outcome {
    if step.attribute("stopwords").is_some_and(|words| !words.texts.is_empty()) {
        return Err(Stop::Mixed("removes the stop words from the whole batch"));
    }
    one(step.data(0)?)
}

#[cfg(test)]
mod tests {
    use crate::engine::analysis::notation::check;

    #[test]
    fn each_rule_follows_the_rows_or_refuses() {
        check(
            super::RULES,
            "x[N,4]; a b = ml.TreeEnsembleClassifier(x) => [N] [N,?]
            x[N]; ml.LinearClassifier(x) => mixed
            x[N,4]; ml.LinearClassifier<post_transform=PROBIT>(x) => mixed
            x[N,4]; ml.SVMClassifier(Transpose(x)) => mixed
            x[N,4]; ml.TreeEnsembleRegressor<n_targets=2>(x) => [N,2]
            x[N,4]; ml.ZipMap(ml.Normalizer(ml.Scaler(x))) => [N,4]
            x[N]; ml.Normalizer(x) => mixed
            x[N,4] y[N,1]; ml.FeatureVectorizer<inputdimensions={4,1}>(x, y) => [N,5]
            x[N,1]; ml.OneHotEncoder<cats_strings={a,b,c}>(x) => [N,1,3]
            x[N,4]; ml.ArrayFeatureExtractor(x, {0,2}) => [N,2]
            i[N,3] w[9]; Reshape(ml.ArrayFeatureExtractor(w, i), {-1,3}) => [N,3]
            x[N,4] i[N]; ml.ArrayFeatureExtractor(x, i) => mixed
            x[N]; ml.ArrayFeatureExtractor(x, {0}) => mixed
            x[N,?]; TfIdfVectorizer(x) => [N,?]
            x[N]; TfIdfVectorizer(x) => mixed
            x[N]; StringNormalizer(x) => [N]
            x[N]; StringNormalizer<stopwords={the}>(x) => mixed",
        );
    }
}
