//! A broker, run in either way.

use std::time::Duration;

use anyhow::Result;
use fabricast::{Broker, Config, Driver, block_for};

pub struct Node {
    pub broker: Broker,
    /// `None` if the broker has a thread of its own.
    pub driver: Option<Driver>,
}

impl Node {
    pub fn start(config: Config, inline: bool) -> Result<Self> {
        if inline {
            let (broker, driver) = Broker::inline(config)?;
            return Ok(Self { broker, driver: Some(driver) });
        }
        Ok(Self { broker: Broker::start(config)?, driver: None })
    }

    #[inline]
    pub fn wait_for<T>(&mut self, timeout: Duration, future: impl Future<Output = T>) -> Option<T> {
        match &mut self.driver {
            Some(driver) => driver.block_for(timeout, future),
            None => block_for(timeout, future),
        }
    }

    pub fn wait<T>(&mut self, future: impl Future<Output = T>) -> T {
        self.wait_for(Duration::MAX, future).expect("there is no timeout")
    }

    /// Says goodbye, whoever else holds the broker.
    pub fn stop(mut self) {
        let broker = self.broker.clone();
        self.wait(broker.shutdown(Duration::from_secs(2))).unwrap_or_else(crate::tell);
    }
}
