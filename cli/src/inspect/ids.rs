//! `fabricast ids`.

use anyhow::{Result, bail, ensure};
use clap::Args;
use fabricast::report::{IdReport, host_ids};
use fabricast::{Config, Observer, Section};

use super::overview::NOBODY;
use crate::output::{Format, or_dash, table};

#[derive(Args)]
pub struct Options {
    /// Ask this running broker, which also tells each id's owner, groups or peer, and recoveries
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    #[command(flatten)]
    format: Format,
}

pub fn run(config: Config, Options { node, format }: &Options) -> Result<()> {
    let ids = match node {
        Some(name) => ask(&Observer::start(config)?, name)?,
        None => host_ids()?,
    };
    let text = || match node {
        Some(_) => listing(&ids, ["OWNER", "FOR", "RECOVERIES", "LAST ERROR"], of_broker),
        None => listing(&ids, ["PROGRAM"], |id| [or_dash(id.program.as_ref())]),
    };
    format.print(&ids, text).map(drop)
}

fn ask(observer: &Observer, name: &str) -> Result<Vec<IdReport>> {
    let reports = observer.survey_node_blocking(name, &[Section::Ids])?;
    match &observer.nodes()[..] {
        [] => bail!(NOBODY),
        nodes => ensure!(!reports.is_empty(), "no node named {name:?} answered; {nodes:?} did"),
    }
    ensure!(reports.iter().all(|it| it.is_complete), "{name} did not answer");
    Ok(reports.into_iter().flat_map(|it| it.ids).collect())
}

fn of_broker(id: &IdReport) -> [String; 4] {
    let groups =
        id.groups.iter().map(ToString::to_string).reduce(|all, next| format!("{all},{next}"));
    [
        or_dash(id.owner),
        or_dash(id.peer.as_deref().or(groups.as_deref())),
        id.recoveries.to_string(),
        or_dash(id.last_error),
    ]
}

fn listing<const N: usize>(
    ids: &[IdReport],
    more: [&str; N],
    cells: impl Fn(&IdReport) -> [String; N],
) -> String {
    let heads =
        ["DEVICE", "NODE", "INTERFACE", "STATE", "SPACE", "QP", "SOURCE", "DESTINATION", "PID"];
    let rows = ids.iter().map(|id| {
        let common = [
            or_dash(id.device.as_ref().map(|device| format!("{device}/{}", or_dash(id.port)))),
            or_dash(id.node_type),
            or_dash(id.interface.as_ref()),
            id.state.to_string(),
            id.port_space.to_string(),
            or_dash(id.qp_number.map(|number| format!("{} {number}", or_dash(id.qp_type)))),
            or_dash(id.source),
            or_dash(id.destination),
            or_dash(id.pid),
        ];
        common.into_iter().chain(cells(id))
    });
    table(heads.into_iter().chain(more), rows)
}
