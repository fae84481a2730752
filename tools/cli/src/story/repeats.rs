// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds what repeats in a list, such as a recursion in a stack or a loop in a path.

const LONGEST_PERIOD: usize = 8;

/// Some items, and how often they come in a row.
pub struct Group<'a, T> {
    pub items: &'a [T],
    pub count: usize,
}

pub fn fold<T: PartialEq>(mut list: &[T]) -> Vec<Group<'_, T>> {
    let mut groups = Vec::new();
    while !list.is_empty() {
        let laps = |period: usize| {
            list.chunks(period)
                .take_while(|lap| *lap == &list[..period])
                .count()
        };
        let repeats = (1..=LONGEST_PERIOD.min(list.len() / 2))
            .map(|period| (period, laps(period)))
            .filter(|&(_, count)| count > 1);
        let (period, count) = repeats
            .rev()
            .max_by_key(|(period, count)| period * count)
            .unwrap_or((1, 1));
        groups.push(Group {
            items: &list[..period],
            count,
        });
        list = &list[period * count..];
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::fold;

    #[test]
    fn repeats_fold_and_lose_nothing() {
        let groups = Vec::from_iter(
            fold(b"xaaaabcbcbcb")
                .iter()
                .map(|group| (group.items, group.count)),
        );
        assert_eq!(groups, [(&b"x"[..], 1), (b"a", 4), (b"bc", 3), (b"b", 1)]);
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let list = Vec::from_iter((0..random.usize(..40)).map(|_| random.u8(..2)));
            assert_eq!(
                Vec::from_iter(
                    fold(&list)
                        .iter()
                        .flat_map(|group| group.items.repeat(group.count))
                ),
                list
            );
        }
    }
}
