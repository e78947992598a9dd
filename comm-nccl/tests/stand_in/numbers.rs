//! NCCL's types and operators, by their codes in `nccl.h`. Exact for numbers that every type holds.

pub(crate) fn size(element: i32) -> usize {
    *[1, 1, 4, 4, 8, 8, 2, 4, 8, 2]
        .get(element as usize)
        .unwrap_or_else(|| crate::breach("an unknown type"))
}

fn decode(element: i32, bytes: &[u8]) -> f64 {
    let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
    let unused = 64 - 8 * bytes.len();
    match element {
        0 | 2 | 4 => ((bits << unused) as i64 >> unused) as f64,
        1 | 3 | 5 => bits as f64,
        6 => {
            f64::from(f32::from_bits(((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) as u32))
                * 2f64.powi(112)
        }
        7 => f32::from_bits(bits as u32).into(),
        8 => f64::from_bits(bits),
        _ => f32::from_bits((bits << 16) as u32).into(),
    }
}

fn encode(element: i32, value: f64) -> u64 {
    let single = |value: f64| u64::from((value as f32).to_bits());
    match element {
        0..=5 => value as i64 as u64,
        6 => single(value) >> 16 & 0x8000 | single(value / 2f64.powi(112)) >> 13 & 0x7fff,
        7 => single(value),
        8 => value.to_bits(),
        _ => single(value) >> 16,
    }
}

pub(crate) fn reduce(element: i32, operator: i32, of_ranks: &[Vec<u8>]) -> Vec<u8> {
    let size = size(element);
    let result = |at: usize| {
        let values = of_ranks.iter().map(|bytes| decode(element, &bytes[at..at + size]));
        let value = match operator {
            0 => values.sum(),
            1 => values.product(),
            2 => values.fold(f64::MIN, f64::max),
            3 => values.fold(f64::MAX, f64::min),
            4 => values.sum::<f64>() / of_ranks.len() as f64,
            _ => crate::breach("an unknown operator"),
        };
        encode(element, value).to_le_bytes().into_iter().take(size)
    };
    (0..of_ranks[0].len()).step_by(size).flat_map(result).collect()
}
