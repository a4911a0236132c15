//! How `top` looks.

use std::cmp::Reverse;
use std::time::Duration;

use fabricast::report::Status;
use ratatui::Frame;
use ratatui::crossterm::event::KeyCode;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Text};
use ratatui::widgets::{Block, Borders, Paragraph, Row, Table, Wrap};

use super::overview::{NOBODY, NodeLine, Overview, TopicRow, Topics};

const NODE_WIDTHS: [Constraint; 9] =
    [Fill(2), Length(8), Fill(3), Length(6), Length(5), Length(5), Length(7), Length(5), Length(6)];
const TOPIC_WIDTHS: [Constraint; 8] =
    [Fill(5), Fill(3), Length(5), Length(5), Fill(3), Length(9), Length(5), Length(10)];
/// A rule with the title, and the heads of the columns.
const HEADING: u16 = 2;

#[derive(Default)]
struct Scroll {
    first: usize,
    height: usize,
}

#[derive(Default)]
pub struct Screen {
    overview: Option<Overview>,
    topic_rows: Vec<TopicRow>,
    by_name: bool,
    /// Of nodes, topics and faults.
    scrolls: [Scroll; 3],
    /// How often Tab was pressed. It starts on the topics.
    tabs: usize,
}

impl Screen {
    pub fn set(&mut self, mut overview: Overview) {
        let publishers = &mut overview.topics.publishers;
        publishers.sort_by(|a, b| a.report.topic.cmp(&b.report.topic));
        if !self.by_name {
            // By order of magnitude, so that rows stay put while rates waver.
            let magnitude = |rate: Option<f64>| (rate.unwrap_or(0.0) as u64 * 3).checked_ilog10();
            publishers.sort_by_key(|it| {
                Reverse((it.report.held_back_by.is_some(), magnitude(it.messages_per_second)))
            });
        }
        self.topic_rows = overview.topics.rows().collect();
        self.overview = Some(overview);
    }

    fn chosen(&self) -> usize {
        (self.tabs + 1) % self.scrolls.len()
    }

    pub fn press(&mut self, key: KeyCode) {
        let Scroll { first, height } = &mut self.scrolls[self.chosen()];
        match key {
            KeyCode::Up | KeyCode::Char('k') => *first = first.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => *first = first.saturating_add(1),
            KeyCode::PageUp => *first = first.saturating_sub(*height),
            KeyCode::PageDown | KeyCode::Char(' ') => *first = first.saturating_add(*height),
            KeyCode::Home => *first = 0,
            KeyCode::End => *first = usize::MAX,
            KeyCode::Tab => self.tabs += 1,
            KeyCode::Char('s') => {
                self.by_name = !self.by_name;
                self.overview.take().into_iter().for_each(|it| self.set(it));
            }
            _ => {}
        }
    }

    pub fn draw(&mut self, frame: &mut Frame<'_>) {
        let chosen = self.chosen();
        let Some(Overview { nodes, incidents, .. }) =
            self.overview.as_ref().filter(|it| !it.nodes.is_empty())
        else {
            let text = if self.overview.is_some() { NOBODY } else { "looking for nodes" };
            return frame
                .render_widget(Paragraph::new(text).wrap(Wrap { trim: true }), frame.area());
        };
        let most = |count: usize, part: u16| {
            count.clamp(1, (frame.area().height / part).max(1).into()) as u16
        };
        let heights = [
            Length(most(nodes.len(), 4) + HEADING),
            Fill(1),
            Length(most(incidents.len(), 6) + 1),
            Length(1),
        ];
        let [top, middle, bottom, last] = Layout::vertical(heights).areas(frame.area());
        let [of_nodes, of_topics, of_faults] = &mut self.scrolls;

        let (shown, block) = of_nodes.window(nodes, "Nodes", top, HEADING, chosen == 0);
        let rows =
            shown.iter().map(|it| (it.cells(), !it.is_complete || it.status != Status::Healthy));
        frame.render_widget(
            table(NodeLine::HEADS, rows, NODE_WIDTHS, block.inner(top)).block(block),
            top,
        );

        let (shown, block) =
            of_topics.window(&self.topic_rows, "Topics", middle, HEADING, chosen == 1);
        let rows = shown.iter().map(|it| (it.cells.clone(), it.is_trouble));
        frame.render_widget(
            table(Topics::HEADS, rows, TOPIC_WIDTHS, block.inner(middle)).block(block),
            middle,
        );

        let (shown, block) = of_faults.window(incidents, "Faults", bottom, 1, chosen == 2);
        let ago =
            |seconds: u64| humantime::format_duration(Duration::from_secs(seconds)).to_string();
        let lines = shown.iter().map(|it| {
            format!(
                "{:>4} ago  {}: {}",
                ago(it.seconds_ago).split(' ').next().unwrap_or_default(),
                it.node,
                it.text
            )
        });
        frame.render_widget(Paragraph::new(Text::from_iter(lines)).block(block), bottom);

        let order = if self.by_name { "trouble and rate" } else { "name" };
        frame.render_widget(
            Line::from(format!("q quit   ↑↓ scroll   Tab next list   s sort by {order}")).dim(),
            last,
        );
    }
}

impl Scroll {
    /// The items that fit, and a rule that says which they are.
    fn window<'a, T>(
        &mut self,
        items: &'a [T],
        title: &str,
        area: Rect,
        heading: u16,
        is_chosen: bool,
    ) -> (&'a [T], Block<'static>) {
        self.height = area.height.saturating_sub(heading).into();
        self.first = self.first.min(items.len().saturating_sub(self.height));
        let end = items.len().min(self.first + self.height);
        let part = if end - self.first < items.len() {
            format!("{}-{end} of ", self.first + 1)
        } else {
            String::new()
        };
        let style = if is_chosen { Style::new().cyan().bold() } else { Style::new() };
        let block = Block::new()
            .borders(Borders::TOP)
            .title(format!("{title}: {part}{} ", items.len()))
            .title_style(style);
        (&items[self.first..end], block)
    }
}

fn table<const N: usize>(
    heads: [&'static str; N],
    rows: impl Iterator<Item = ([String; N], bool)>,
    widths: [Constraint; N],
    area: Rect,
) -> Table<'static> {
    // On a narrow screen the last columns go, so that names can be read.
    let kept = N.min(2 + usize::from(area.width.saturating_sub(24)) / 8);
    let widths: [_; N] =
        std::array::from_fn(|index| if index < kept { widths[index] } else { Length(0) });
    let columns = Layout::horizontal(widths).spacing(1).areas::<N>(area);
    let rows = rows.map(|(cells, is_trouble)| {
        let cells =
            cells.into_iter().zip(columns).map(|(text, column)| fitted(text, column.width.into()));
        Row::new(cells).style(if is_trouble { Style::new().red() } else { Style::new() })
    });
    Table::new(rows, widths).header(Row::new(heads).bold())
}

/// Topics and default names differ at their ends, so the middle goes.
fn fitted(text: String, width: usize) -> String {
    let count = text.chars().count();
    if count <= width {
        return text;
    }
    let (front, back) = (width.saturating_sub(1) / 2, width / 2);
    text.chars().take(front).chain(['…']).chain(text.chars().skip(count - back)).collect()
}
