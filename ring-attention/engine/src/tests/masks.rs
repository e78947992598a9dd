//! The named masks and the patterns, against their definitions.

use std::ops::Range;

use proptest::{collection::vec, option::weighted, prelude::*};

use super::{
    api::{alone, refused},
    array::Array,
    case::{Case, Machine},
    random::sequences,
    reference, seeded,
};
use crate::{
    Branch, ElementType, Pattern, Rectangle, Sequence,
    device::cpu::Isa,
    spec::{Mask, RangeTable},
};

/// For each query, a character for each key.
fn picture(sequence: &Sequence, entry: usize) -> Vec<String> {
    let mask = Mask::new(sequence).unwrap();
    let mut reader = mask.reader(mask.batch().variant(entry));
    let row = |query| {
        let mut row = vec![b'.'; sequence.keys];
        let seen = reader.seen(query);
        seen.iter().for_each(|range| row[range.start()..range.end()].fill(b'#'));
        assert_eq!(seen.len(), row.iter().filter(|&&key| key == b'#').count());
        String::from_utf8(row).unwrap()
    };
    (0..sequence.queries).map(row).collect()
}

fn drawn(sequence: &Sequence, sees: impl Fn(usize, usize) -> bool) -> Vec<String> {
    let row =
        |query| (0..sequence.keys).map(|key| if sees(query, key) { '#' } else { '.' }).collect();
    (0..sequence.queries).map(row).collect()
}

#[test]
fn the_named_masks_look_as_they_are_known() {
    let five = || Sequence::new(5);
    let image = 1..3;
    for (sequence, expected) in [
        (five().causal().window(1).first_tokens(1), "#.... ##... ###.. #.##. #..##"),
        (
            five().causal().window(0).first_tokens(1).left_padding([1]),
            "..... .#... .##.. .#.#. .#..#",
        ),
        (five().prefix_lm(3), "###.. ###.. ###.. ####. #####"),
        (five().prefix_lm(2).documents([0, 2, 5]), "##... ##... ..##. ..##. ..###"),
        (five().causal().chunks(2), "#.... ##... ..#.. ..##. ....#"),
        (five().chunks(2).left_padding([1]), "..... .##.. .##.. ...## ...##"),
        (five().queries(2).causal().chunks(2).first_tokens(1), "#.##. #...#"),
        (five().bidirectional(vec![vec![image]]), "#.... ###.. ###.. ####. #####"),
        (five().causal().position_ids([[4, 5, 0, 1, 1]]), "#.... ##... ..#.. ..##. ....#"),
        (
            five().pattern(Pattern::shared_prefix(1, [2, 1]).unwrap()),
            "#.... ##... ###.. #..#. .....",
        ),
        (
            five().pattern(Pattern::blocks(2, [vec![2], vec![], vec![2, 0]]).unwrap()),
            "....# ....# ..... ..... ##..#",
        ),
    ] {
        assert_eq!(picture(&sequence, 0).join(" "), expected);
    }
}

fn ranges(tokens: usize) -> impl Strategy<Value = Range<usize>> {
    (0..=tokens, 0..=tokens).prop_map(|(a, b)| a.min(b)..a.max(b))
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn the_mask_is_its_plain_statement((sequence, batch) in sequences()) {
        prop_assume!(sequence.queries * sequence.keys < 20_000);
        for entry in 0..batch {
            let expected = drawn(&sequence, |query, key| reference::sees(&sequence, entry, query, key));
            prop_assert_eq!(picture(&sequence, entry), expected);
        }
    }

    #[test]
    fn lists_of_ranges_give_their_union(lists in vec(vec(ranges(20), 0..5), 0..8)) {
        let sequence = Sequence::new(20).queries(lists.len()).pattern(Pattern::ranges(lists.clone()).unwrap());
        let sees = |query: usize, key| lists[query].iter().any(|range| range.contains(&key));
        prop_assert_eq!(picture(&sequence, 0), drawn(&sequence, sees));
    }

    #[test]
    fn rectangles_give_their_union(all in vec((ranges(12), ranges(17), any::<bool>()), 0..6)) {
        let rectangle = |(queries, keys, causal): (Range<usize>, Range<usize>, bool)| match causal {
            true => Rectangle::causal(queries, keys),
            false => Rectangle::full(queries, keys),
        };
        let pattern = Pattern::rectangles(all.iter().cloned().map(rectangle)).unwrap();
        let sequence = Sequence::new(17).queries(13).pattern(pattern);
        let sees = |query, key| all.iter().any(|(queries, keys, causal)| {
            queries.contains(&query) && keys.contains(&key) && (!causal || keys.end - key >= queries.end - query)
        });
        prop_assert_eq!(picture(&sequence, 0), drawn(&sequence, sees));
    }

    #[test]
    fn a_token_of_a_tree_sees_its_path_and_is_numbered_along_it(
        given in vec((weighted(0.8, any::<prop::sample::Index>()), 0..4usize), 0..8),
    ) {
        let (mut branches, mut paths, mut each_token) = (Vec::new(), Vec::<Vec<usize>>::new(), Vec::new());
        for (number, (parent, tokens)) in given.into_iter().enumerate() {
            let parent = parent.filter(|_| number > 0).map(|parent| parent.index(number));
            branches.push(parent.map_or(Branch::root(tokens), |parent| Branch::after(parent, tokens)));
            let mut path = parent.map_or(Vec::new(), |parent| paths[parent].clone());
            for _ in 0..tokens {
                path.push(each_token.len());
                each_token.push(path.clone());
            }
            paths.push(path);
        }
        let sequence = Sequence::new(each_token.len()).pattern(Pattern::tree(branches).unwrap());
        prop_assert_eq!(picture(&sequence, 0), drawn(&sequence, |query, key| each_token[query].contains(&key)));
        let depths = Vec::from_iter(each_token.iter().map(|path| path.len() - 1));
        prop_assert_eq!(alone(sequence).unwrap().position_ids(), [depths]);
    }
}

#[test]
fn bad_patterns_are_refused_by_name() {
    let (high, low) = (5, 2);
    refused(Pattern::ranges([[0..1, 1..2], [0..1, high..low]]), "a key range of query 1 is 5..2");
    refused(Pattern::blocks(0, [[0]]), "blocks have 0 tokens");
    refused(Pattern::blocks(9, [[usize::MAX]]), "past the limit");
    refused(Pattern::rectangles([Rectangle::full(0..1, 0..usize::MAX)]), "the keys of rectangle 0");
    refused(Pattern::tree([Branch::root(1), Branch::after(1, 1)]), "branch 1 continues branch 1");
    refused(Pattern::shared_prefix(1, [usize::MAX]), "branch 1 is 1..");
    let eight = |pattern: crate::Result<Pattern>| Sequence::new(8).pattern(pattern.unwrap());
    refused(alone(eight(Pattern::blocks(4, [[0]]))), "at most 4 queries, but there are 8");
    refused(alone(eight(Pattern::blocks(4, [[0], [2]]))), "reach 9, past the 8 keys");
    refused(alone(eight(Pattern::shared_prefix(5, [4]))), "at least 9 queries");
    refused(
        alone(eight(Pattern::shared_prefix(1, [1])).queries(4)),
        "a tree needs as many queries as keys",
    );
}

#[test]
fn causal_queries_that_share_a_long_list_hold_it_once() {
    // Every query sees every other key up to its own, which is 2²⁶ ranges in all.
    const TOKENS: usize = 1 << 14;
    let stripes =
        (0..TOKENS / 2).map(|stripe| Rectangle::full(0..TOKENS, 2 * stripe..2 * stripe + 1));
    let sequence = Sequence::new(TOKENS).causal().pattern(Pattern::rectangles(stripes).unwrap());
    let (mut reader, mut table) =
        (Mask::new(&sequence).unwrap().reader(0), RangeTable::new(TOKENS).unwrap());
    (0..TOKENS).for_each(|query| table.push(reader.seen(query), |keys| keys).unwrap());
    let table = table.renumbered(|keys| keys).unwrap();
    assert!(table.iter().skip(2).all(|seen| seen.list() == Some(0)));
    assert_eq!(table.get(TOKENS - 1).len(), TOKENS / 2);
}

#[test]
fn long_sparse_masks_are_right_as_lists_and_as_dense_masks_on_any_threads() {
    const TOKENS: usize = 1600;
    let scattered = |row: usize, count, of| {
        (0..count).map(move |draw: usize| (row * 7919 + draw * draw * 613) % of)
    };
    let masks = [
        Sequence::new(TOKENS).causal().window(70).first_tokens(3),
        Sequence::new(TOKENS)
            .pattern(Pattern::blocks(1, (0..TOKENS).map(|row| scattered(row, 5, TOKENS))).unwrap()),
        Sequence::new(TOKENS)
            .pattern(Pattern::blocks(50, (0..32).map(|row| scattered(row, 3, 32))).unwrap()),
    ];
    for sequence in masks {
        let flags = picture(&sequence, 0).concat();
        let visible = Array {
            shape: [1, 1, TOKENS, TOKENS],
            values: flags.bytes().map(|key| f64::from(key == b'#')).collect(),
        };
        let listed = Case::random(sequence, [1, 1, 1, 4, 4], ElementType::F32, 1).trained();
        let mut dense = Case { sequence: Sequence::new(TOKENS), ..listed.clone() };
        dense.options.visible = Some(visible);
        listed.assert_right(&dense.run(Machine::with_ranks(1).members()));
        for isa in Isa::available() {
            let run =
                |threads| listed.run(Machine { isa, threads, ..Machine::with_ranks(1) }.members());
            listed.assert_right(&run(1));
            assert!(run(3).bits() == run(1).bits());
        }
    }
}

#[test]
fn no_label_is_seen_by_the_token_that_predicts_it_or_lies_on_another_path() {
    let (six, image) = (|| Sequence::new(6).causal(), 2..5);
    for (sequence, expected) in [
        (six().prefix_lm(3), "001110"),
        (six().bidirectional(vec![vec![image]]), "110010"),
        (six().left_padding([2]), "001110"),
        (six().chunks(2).window(0), "111110"),
        (six().pattern(Pattern::shared_prefix(2, [2, 2]).unwrap()), "111010"),
        (six().position_ids([[0, 1, 2, 0, 1, 2]]), "110110"),
    ] {
        let labels = alone(sequence).unwrap().has_labels(1).unwrap();
        assert_eq!(
            String::from_iter(labels.into_iter().map(|has| if has { '1' } else { '0' })),
            expected
        );
    }
}
