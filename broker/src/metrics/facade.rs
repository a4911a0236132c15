//! Hands a broker's readings to the recorder that the program installed before it.

use std::sync::Arc;
use std::time::Duration;

use fabricast_actors::Hub;
use metrics::{counter, describe_counter, describe_gauge, gauge};

use super::readings;

pub fn record_each_second(hub: Arc<Hub>) {
    let labels =
        [("cluster", hub.settings.cluster.to_string()), ("node", hub.settings.name.to_string())];
    let handles = readings(&hub.stats(), &hub.health()).map(|reading| -> Box<dyn Fn(u64)> {
        if reading.is_counter() {
            describe_counter!(reading.name, reading.help);
            let counter = counter!(reading.name, &labels);
            Box::new(move |value| counter.absolute(value))
        } else {
            describe_gauge!(reading.name, reading.help);
            let gauge = gauge!(reading.name, &labels);
            Box::new(move |value| gauge.set(value as f64))
        }
    });
    tokio::task::spawn_local(async move {
        let mut stopped = std::pin::pin!(hub.stopped());
        let record = || {
            handles
                .iter()
                .zip(readings(&hub.stats(), &hub.health()))
                .for_each(|(set, it)| set(it.value))
        };
        while tokio::time::timeout(Duration::from_secs(1), &mut stopped).await.is_err() {
            record();
        }
        record();
    });
}
