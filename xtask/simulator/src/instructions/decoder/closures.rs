//! The ways to make the closure that runs an instruction.

use super::Decoder;
use crate::{
    Result,
    machine::{Context, Flow, Run, Slot, Value, lanewise},
};

pub(crate) fn run(
    work: impl Fn(&mut Context) -> Result<Flow> + Send + Sync + 'static,
) -> Result<Run> {
    Ok(Box::new(work))
}

/// For an instruction after which the next always follows.
pub(crate) fn plain(
    work: impl Fn(&mut Context) -> Result<()> + Send + Sync + 'static,
) -> Result<Run> {
    run(move |context| work(context).map(|()| Flow::Next))
}

pub(crate) fn nothing() -> Result<Run> {
    plain(|_| Ok(()))
}

/// Sets `target` in each lane to a function of three registers, which it need not all use.
pub(crate) fn map<A: Value, B: Value, C: Value, R: Value>(
    target: Slot,
    [a, b, c]: [Slot; 3],
    function: impl Fn(A, B, C) -> R + Send + Sync + 'static,
) -> Result<Run> {
    plain(move |Context { warp, lanes, .. }| {
        let (a, b, c) = (warp.registers.get(a), warp.registers.get(b), warp.registers.get(c));
        warp.registers.set(target, *lanes, lanewise(|lane| function(a[lane], b[lane], c[lane])));
        Ok(())
    })
}

impl Decoder<'_, '_> {
    pub(crate) fn unary<A: Value, R: Value>(
        &mut self,
        function: impl Fn(A) -> R + Send + Sync + 'static,
    ) -> Result<Run> {
        let a = self.source(1, A::TYPE)?;
        map(self.target()?, [a; 3], move |a, _: A, _: A| function(a))
    }

    pub(crate) fn binary<A: Value, B: Value, R: Value>(
        &mut self,
        function: impl Fn(A, B) -> R + Send + Sync + 'static,
    ) -> Result<Run> {
        let [a, b] = [self.source(1, A::TYPE)?, self.source(2, B::TYPE)?];
        map(self.target()?, [a, b, b], move |a, b, _: B| function(a, b))
    }

    pub(crate) fn ternary<A: Value, B: Value, C: Value, R: Value>(
        &mut self,
        function: impl Fn(A, B, C) -> R + Send + Sync + 'static,
    ) -> Result<Run> {
        let sources =
            [self.source(1, A::TYPE)?, self.source(2, B::TYPE)?, self.source(3, C::TYPE)?];
        map(self.target()?, sources, function)
    }
}
