use super::{
    Cluster, Demand, Model, Rates, arrange, picture::Picture, survey::Survey, timeline::Timeline,
};
use crate::{Layout, Result, Sequence, Strategy, error::require, mask::Mask};

/// What a job would do, worked out with no rank and no tensor.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Forecast {
    /// Never [`Layout::Auto`].
    pub layout: Layout,
    /// Never [`Strategy::Auto`].
    pub strategy: Strategy,
    /// How many neighbouring ranks trade tokens for heads: 1, but for Ulysses and its hybrid.
    pub team: usize,
    /// The predicted time of one call, with its backward pass if the workload has one.
    pub seconds: f64,
    /// In rank order.
    pub ranks: Vec<RankForecast>,
    picture: Picture,
}

/// One rank's part of a [`Forecast`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RankForecast {
    /// The visible query-key pairs that it computes in one pass, over all heads and entries. Exact.
    pub pairs: u64,
    /// The bytes of tensors that it sends, not counting a bias or a dense mask. Exact.
    pub bytes_sent: u64,
    /// Its own tensors and its working memory. An estimate.
    pub peak_bytes: u64,
}

impl Forecast {
    /// The most ranks in a forecast.
    pub const MAX_RANKS: usize = 1 << 12;

    /// An SVG picture of the mask, coloured by the rank that computes each part, beside the timeline.
    pub fn svg(&self) -> String {
        self.picture.to_string()
    }
}

impl Sequence {
    /// What ranks with these `rates` would choose and do, for the [workload](Self::workload).
    /// `hosts` has a number for each rank, which is the same for those that share a host.
    ///
    /// ```
    /// use ring_attention::{Rates, Sequence, Strategy, Workload};
    ///
    /// let step = Sequence::new(1 << 20).queries(1).workload(Workload::new(32, 128).kv_heads(8));
    /// let forecast = step.forecast(&[0, 0, 1, 1], Rates::GPU)?;
    /// assert_eq!(forecast.strategy, Strategy::PassQ);
    /// # Ok::<(), ring_attention::Error>(())
    /// ```
    pub fn forecast(&self, hosts: &[usize], rates: Rates) -> Result<Forecast> {
        let (count, limit) = (hosts.len(), Forecast::MAX_RANKS);
        require!(count <= limit, "{count} ranks are past the limit of {limit} for a forecast");
        let (mask, cluster) = (&Mask::new(self)?, &Cluster::new(hosts, Some(rates))?);
        let demand = Demand::expected(self.workload, mask)?;
        let model = Model { mask, cluster, demand, strategy: self.strategy, cached: false };
        let (layout, deals) = arrange(self, cluster)?;
        let (_, method) = model.choose(std::slice::from_ref(&deals))?;
        let timeline = Timeline::new(&model, &Survey::new(mask, &deals), method);
        Ok(Forecast {
            layout,
            strategy: method.strategy,
            team: method.team,
            seconds: timeline.seconds(),
            ranks: model.traffic(&deals, method)?,
            picture: Picture::new(mask, (layout, &deals, method), timeline),
        })
    }
}
