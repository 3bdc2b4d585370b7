//! Greedy CTC decoding of a recogniser's probabilities.

/// Returns the first class that has the highest score, and that score.
pub fn best(scores: &[[u8; 4]]) -> (usize, f32) {
    // Sixteen running maxima let the compiler use SIMD, which a single one would not.
    let higher = |a: f32, b: f32| if b > a { b } else { a };
    let mut lanes = [f32::NEG_INFINITY; 16];
    let (blocks, rest) = scores.as_chunks::<16>();
    for block in blocks {
        lanes = std::array::from_fn(|lane| higher(lanes[lane], f32::from_le_bytes(block[lane])));
    }
    let most = rest.iter().map(|score| f32::from_le_bytes(*score)).chain(lanes).fold(f32::NEG_INFINITY, higher);
    (scores.iter().position(|score| f32::from_le_bytes(*score) == most).unwrap_or(0), most)
}

/// Returns one line's text and the mean score of its characters. Each step has a score for the blank, for each of
/// `characters`, and maybe for a space.
pub fn decode(steps: &[[u8; 4]], classes: usize, characters: &[String]) -> (String, f32) {
    let mut text = String::new();
    let mut before = 0;
    let mut sum = 0.0;
    let mut count = 0_u32;
    for (class, score) in steps.chunks(classes).map(best) {
        if std::mem::replace(&mut before, class) != class && class > 0 {
            text += characters.get(class - 1).map_or(" ", String::as_str);
            sum += score;
            count += 1;
        }
    }
    (text, sum / count.max(1) as f32)
}
