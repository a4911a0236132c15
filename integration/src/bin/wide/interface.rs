//! The ways to call the library. Both ends of a cell use the same.

use std::time::Duration;

use anyhow::{Result, anyhow};
use fabricast::{Broker, Config, Keys, Routing};

use crate::ends::{Body, Run, Typed};
use crate::{Case, Feature, command};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Interface {
    /// Raw bytes, as all but `Typed` have.
    Blocking,
    Typed,
    /// On tokio.
    Async,
    Inline,
    /// The subscriber feeds an actor on the broker's arbiter.
    Actor,
    Command,
}

impl Interface {
    pub const ALL: [Self; 6] =
        [Self::Blocking, Self::Typed, Self::Async, Self::Inline, Self::Actor, Self::Command];

    pub fn blocks(self) -> bool {
        matches!(self, Self::Blocking | Self::Typed)
    }

    /// Messages a second, unless this interface lacks the feature.
    pub fn time(self, case: Case) -> Result<Option<f64>> {
        match self {
            Self::Command => command::time(case),
            Self::Typed => self.time_with::<Typed>(case).map(Some),
            _ => self.time_with::<[u8]>(case).map(Some),
        }
    }

    fn time_with<T: Body + ?Sized>(self, case: Case) -> Result<f64> {
        let config = match case.feature {
            Feature::Multicast => Config::builder().route(Routing::Multicast),
            Feature::Sealed => Config::builder().keys(Keys::generate()?),
            _ => Config::builder(),
        };
        let (config, run) = (config.build()?, Run::new(case, self));
        std::thread::scope(|scope| {
            let sink =
                scope.spawn(|| self.host(config.clone(), async |it| run.sink::<T>(it).await));
            let start = self.host(config.clone(), async |it| run.source::<T>(it).await)?;
            let (end, received) = sink.join().map_err(|_| anyhow!("the sink panicked"))??;
            Ok(received as f64 / (end - start).as_secs_f64())
        })
    }

    fn host<T>(self, config: Config, work: impl AsyncFnOnce(&Broker) -> Result<T>) -> Result<T> {
        match self {
            Self::Inline => {
                let (broker, mut driver) = Broker::inline(config)?;
                driver.block_on(work(&broker))
            }
            Self::Actor => actix::System::new().block_on(async {
                let broker = Broker::start_here(config)?;
                let outcome = work(&broker).await;
                broker.shutdown(Duration::from_secs(10)).await?;
                outcome
            }),
            _ => {
                let runtime =
                    tokio::runtime::Builder::new_current_thread().enable_time().build()?;
                runtime.block_on(work(&Broker::start(config)?))
            }
        }
    }
}
