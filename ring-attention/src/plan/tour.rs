//! One rank's part in moving keys: at each step, the rows to receive, to send and to compute on.
//!
//! At step s, rank r works on the keys of rank r - s, cut to the rows that its queries see. In a ring
//! they come from the previous rank if that held them all one step earlier, else from their owner.
//! Their gradients follow them, growing at each rank, and go home from the last that holds them. An
//! all-gather has the same steps, but all in one turn, so every block comes from its owner.
//!
//! Where ranks form teams, read "team" for "rank": the same member of each team forms a ring.

use super::{Selection, Sight};
use crate::{
    layout::{Deal, Shard},
    mask::Mask,
    strategy::Method,
};

/// Rows that go to or come from a peer.
#[derive(Clone, Debug)]
pub(crate) struct Parcel {
    pub(crate) peer: usize,
    pub(crate) rows: Selection,
}

impl Parcel {
    fn unless_empty(peer: usize, rows: Selection) -> Option<Self> {
        (!rows.is_empty()).then_some(Self { peer, rows })
    }

    /// Takes out of `parcel` the rows that go on round the ring.
    fn keep_all_but(parcel: &mut Option<Self>, onward: &Selection) {
        *parcel =
            parcel.take().and_then(|all| Self::unless_empty(all.peer, all.rows.without(onward)));
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Step {
    /// The shard of keys that this step's rows belong to.
    pub(crate) shard: Shard,
    /// The rows to work on, and who has them. At step 0, this rank's whole shard.
    pub(crate) block: Parcel,
    /// Whether another borrower passes the block on, and so sends its gradients after it.
    pub(crate) second_hand: bool,
    /// Rows of the previous step's block that the next rank needs for this step.
    pub(crate) relay: Option<Parcel>,
    /// Rows of this rank's own shard that a rank needs for this step, and its neighbour lacks.
    pub(crate) supply: Option<Parcel>,
    /// Rows of this step's block that travel no further, so their gradients go to their owner.
    pub(crate) homeward: Option<Parcel>,
    /// Rows of this rank's own shard whose gradients come home after this step.
    pub(crate) homecoming: Option<Parcel>,
}

/// The steps, in turns. The blocks of a turn arrive together, during the turn before.
#[derive(Clone, Debug)]
pub(crate) struct Tour {
    pub(crate) steps: Vec<Step>,
    steps_per_turn: usize,
}

impl Tour {
    /// A rank works on its own `keys` and on no others.
    pub(super) fn at_home(mask: &Mask, keys: Shard, rank: usize) -> Self {
        let block = Parcel { peer: rank, rows: Selection::whole(&keys, mask.batch().variants()) };
        let (relay, supply, homeward, homecoming) = (None, None, None, None);
        let own =
            Step { shard: keys, block, second_hand: false, relay, supply, homeward, homecoming };
        Self { steps: vec![own], steps_per_turn: 1 }
    }

    pub(super) fn new(
        mask: &Mask,
        [queries, keys]: [&Deal; 2],
        method: Method,
        rank: usize,
    ) -> Self {
        let size = method.team;
        let (teams, team) = (keys.ranks / size, rank / size);
        let home = keys.team_shard(team, size);
        let mut steps = Self::at_home(mask, home.clone(), rank).steps;
        let steps_per_turn = method.steps_per_turn(teams);
        if teams == 1 {
            return Self { steps, steps_per_turn };
        }

        let peer = |team: usize| team * size + rank % size;
        let sight = |team: usize| Sight::new(mask, &queries.team_shard(team, size));
        let (next, previous) = ((team + 1) % teams, (team + teams - 1) % teams);
        let ([behind, own, ahead], relays) =
            ([previous, team, next].map(sight), steps_per_turn == 1);
        // The rows of this rank's shard that were in use one step earlier.
        let mut lent = steps[0].block.rows.clone();
        for step in 1..teams {
            let owner = (team + teams - step) % teams;
            let shard = keys.team_shard(owner, size);
            let rows = own.within(&shard);
            let second_hand = relays && step > 1 && behind.within(&shard).contains(&rows);

            let before = &mut steps[step - 1];
            let relay = Parcel::unless_empty(peer(next), ahead.within(&before.shard))
                .filter(|relay| relays && before.block.rows.contains(&relay.rows));
            if let Some(relay) = &relay {
                Parcel::keep_all_but(&mut before.homeward, &relay.rows);
            }

            let borrower = (team + step) % teams;
            let wanted = sight(borrower).within(&home);
            let homecoming = Parcel::unless_empty(peer(borrower), wanted.clone());
            let supply = homecoming.clone().filter(|_| !relays || !lent.contains(&wanted));
            if supply.is_none() {
                Parcel::keep_all_but(&mut before.homecoming, &wanted);
            }
            lent = wanted;

            let homeward = Parcel::unless_empty(peer(owner), rows.clone());
            let block = Parcel { peer: peer(if second_hand { previous } else { owner }), rows };
            steps.push(Step { shard, block, second_hand, relay, supply, homeward, homecoming });
        }
        Self { steps, steps_per_turn }
    }

    /// The step on the rank's own keys, which is turn 0.
    pub(crate) fn home(&self) -> &Step {
        &self.steps[0]
    }

    pub(crate) fn turns(&self) -> usize {
        1 + (self.steps.len() - 1).div_ceil(self.steps_per_turn)
    }

    /// The steps of a turn that work on other ranks' keys: none in turn 0, or after the last.
    pub(crate) fn borrowed(&self, turn: usize) -> &[Step] {
        let steps = || self.steps[1..].chunks(self.steps_per_turn).nth(turn.checked_sub(1)?);
        steps().unwrap_or_default()
    }
}
