//! The cost model's prediction for a job, as users see it.

use super::{
    call_shape::CallShape,
    choice::choose_layout,
    model::Model,
    picture::Picture,
    rates::{Cluster, Rates},
    survey::Survey,
    timeline::Timeline,
    traffic::RankForecast,
};
use crate::{
    error::{Result, require},
    spec::{Layout, Mask, Sequence, Strategy},
};

/// What a job would do, worked out with no rank and no tensor.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Forecast {
    /// Never [`Layout::Auto`].
    pub layout: Layout,
    /// Never [`Strategy::Auto`].
    pub strategy: Strategy,
    /// The size of a Ulysses group, whose ranks exchange tokens for heads in an all-to-all. It is 1
    /// unless the strategy is Ulysses or its hybrid.
    pub team: usize,
    /// The predicted time of one call, with its backward pass if the workload has one.
    pub seconds: f64,
    /// Each rank's part, in rank order.
    pub ranks: Vec<RankForecast>,
    picture: Picture,
}

impl Forecast {
    /// The most ranks in a forecast.
    pub const MAX_RANKS: usize = 1 << 12;

    /// An SVG picture of the mask, coloured by the rank that computes each part, beside the
    /// timeline.
    pub fn svg(&self) -> String {
        self.picture.to_string()
    }
}

impl Sequence {
    /// What ranks with these `rates` would choose and do, for the [workload](Self::workload).
    /// `hosts` has a number for each rank, which is the same for those that share a host.
    ///
    /// ```
    /// use ring_attention_engine::{Rates, Sequence, Strategy, Workload};
    ///
    /// let step = Sequence::new(1 << 20).queries(1).workload(Workload::new(32, 128).kv_heads(8));
    /// let forecast = step.forecast(&[0, 0, 1, 1], Rates::GPU)?;
    /// assert_eq!(forecast.strategy, Strategy::PassQ);
    /// # Ok::<(), ring_attention_engine::Error>(())
    /// ```
    pub fn forecast(&self, hosts: &[usize], rates: Rates) -> Result<Forecast> {
        let (count, limit) = (hosts.len(), Forecast::MAX_RANKS);
        require!(count <= limit, "{count} ranks are past the limit of {limit} for a forecast");
        let (mask, cluster) = (&Mask::new(self)?, &Cluster::new(hosts, Some(rates))?);
        let call = CallShape::expected(self.workload, mask)?;
        let model = Model { mask, cluster, call, strategy: self.strategy, cached: false };
        let (layout, partitions) = choose_layout(self, cluster)?;
        let method = model.choose(std::slice::from_ref(&partitions))?.method;
        let timeline = Timeline::new(&model, &Survey::new(mask, &partitions), method);
        Ok(Forecast {
            layout,
            strategy: method.strategy,
            team: method.ulysses,
            seconds: timeline.seconds(),
            ranks: model.traffic(&partitions, method)?,
            picture: Picture::new(mask, layout, &partitions, method, timeline),
        })
    }
}
