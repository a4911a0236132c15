//! A node's report in Prometheus's text format.

use std::cmp::Reverse;

use prometheus::core::Collector;
use prometheus::{
    GaugeVec, IntCounter, IntCounterVec, IntGauge, Opts, Registry, Result, TextEncoder,
};

use super::readings;
use crate::report::PublisherReport;
use crate::{NodeReport, Route};

/// Publishers, and subscribing nodes of theirs, that have series: those furthest behind, then the busiest.
const MOST_SERIES: usize = 1000;

struct Page(Registry);

impl Page {
    fn add<C: Collector + Clone + 'static>(&self, made: Result<C>) -> Result<C> {
        let metric = made?;
        self.0.register(Box::new(metric.clone())).map(|()| metric)
    }

    fn gauges(&self, name: &str, help: &str, labels: &[&str]) -> Result<GaugeVec> {
        self.add(GaugeVec::new(Opts::new(name, help).namespace("fabricast"), labels))
    }

    fn counters(&self, name: &str, help: &str, labels: &[&str]) -> Result<IntCounterVec> {
        self.add(IntCounterVec::new(Opts::new(name, help).namespace("fabricast"), labels))
    }

    fn add_peers(&self, report: &NodeReport) -> Result<()> {
        let linked =
            self.gauges("peer_linked", "Whether there is a link to the peer", &["peer"])?;
        let round_trip =
            self.gauges("peer_round_trip_seconds", "Of the link's heartbeats", &["peer"])?;
        // Of namesakes, one with no link is the last, and stands.
        let (sound, broken): (Vec<_>, Vec<_>) = report.peers.iter().partition(|it| it.has_link);
        for peer in sound.into_iter().chain(broken) {
            linked.with_label_values(&[&*peer.name]).set(u8::from(peer.has_link).into());
            round_trip.with_label_values(&[&*peer.name]).set(peer.round_trip.as_secs_f64());
        }
        Ok(())
    }

    /// Each publisher has its own counters, since a sum would fall when one closed.
    fn add_topics(&self, mut publishers: Vec<PublisherReport>) -> Result<()> {
        let messages =
            self.counters("topic_messages_total", "Messages published", &["topic", "stream"])?;
        let bytes = self.counters(
            "topic_bytes_total",
            "Bytes of the records published",
            &["topic", "stream"],
        )?;
        let both = ["topic", "peer"];
        let lag =
            self.gauges("topic_lag_bytes", "Bytes that the peer has not acknowledged", &both)?;
        let holding = self.gauges("topic_held_back", "Publishers that wait for the peer", &both)?;
        let multicast =
            self.gauges("topic_multicast", "Whether multicast serves the peer", &both)?;
        publishers.sort_by_cached_key(|it| {
            Reverse((it.audience.iter().map(|node| node.behind).max(), it.bytes))
        });
        publishers.truncate(MOST_SERIES);
        for publisher in &publishers {
            messages
                .with_label_values(&[&*publisher.topic, &publisher.stream.to_string()])
                .inc_by(publisher.messages);
            bytes
                .with_label_values(&[&*publisher.topic, &publisher.stream.to_string()])
                .inc_by(publisher.bytes);
        }
        let mut pairs: Vec<_> = publishers
            .iter()
            .flat_map(|it| it.audience.iter().map(move |node| (it, node)))
            .collect();
        pairs.sort_by_key(|(_, node)| Reverse(node.behind));
        for (publisher, node) in pairs.into_iter().take(MOST_SERIES) {
            let labels = [&*publisher.topic, &*node.node];
            lag.with_label_values(&labels).add(node.behind as f64);
            holding
                .with_label_values(&labels)
                .add(u8::from(publisher.held_back_by.as_ref() == Some(&node.node)).into());
            multicast
                .with_label_values(&labels)
                .set(u8::from(node.route == Route::Multicast).into());
        }
        Ok(())
    }
}

pub fn of(cluster: &str, report: NodeReport) -> Result<String> {
    let labels = [("cluster", cluster), ("node", &report.name)];
    let page = Page(Registry::new_custom(
        None,
        Some(labels.into_iter().map(|(name, value)| (name.into(), value.into())).collect()),
    )?);
    for reading in readings(&report.stats, &report.health) {
        if reading.is_counter() {
            page.add(IntCounter::new(reading.name, reading.help))?.inc_by(reading.value);
        } else {
            page.add(IntGauge::new(reading.name, reading.help))?.set(reading.value.cast_signed());
        }
    }
    page.add_peers(&report)?;
    page.add_topics(report.publishers)?;
    TextEncoder::new().encode_to_string(&page.0.gather())
}
