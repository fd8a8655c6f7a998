//! What the user has chosen to see, and what each key does.

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::figures::{Figures, Sort};

const PAGE_ROWS: isize = 10;
const LONGEST_INPUT_BYTES: usize = 256;

pub struct View {
    pub shows_tasks: bool,
    group_sort: Sort,
    task_sort: Sort,
    /// By name, so that the choice stays when the order changes.
    group: Option<String>,
    task_row: usize,
    /// The group being changed, and the assignments typed so far.
    pub input: Option<(String, String)>,
    /// Stays until the next key.
    pub message: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Quit,
    Set { group: String, assignments: Vec<String> },
}

impl View {
    pub fn new(figures: &Figures) -> Self {
        let is_machine = figures.no_daemon.is_some();
        Self {
            shows_tasks: is_machine && figures.status.groups.is_empty(),
            group_sort: if is_machine { Sort::Rate } else { Sort::Name },
            task_sort: Sort::Rate,
            group: None,
            task_row: 0,
            input: None,
            message: None,
        }
    }

    pub fn sort(&self) -> Sort {
        if self.shows_tasks { self.task_sort } else { self.group_sort }
    }

    /// The chosen row of the table that is shown.
    pub fn row(&self, figures: &Figures) -> usize {
        if self.shows_tasks {
            return self.task_row.min(figures.tasks.len().saturating_sub(1));
        }
        figures
            .groups(self.group_sort)
            .iter()
            .position(|(name, _)| Some(*name) == self.group.as_deref())
            .unwrap_or(0)
    }

    pub fn on_key(&mut self, key: KeyEvent, figures: &Figures) -> Option<Action> {
        self.message = None;
        if key.modifiers.contains(KeyModifiers::CONTROL) {
            return match key.code {
                KeyCode::Char('c') if self.input.take().is_none() => Some(Action::Quit),
                _ => None,
            };
        }
        if self.input.is_some() {
            return self.type_in(key.code);
        }
        match key.code {
            KeyCode::Char('q') => return Some(Action::Quit),
            KeyCode::Up | KeyCode::Char('k') => self.step(-1, figures),
            KeyCode::Down | KeyCode::Char('j') => self.step(1, figures),
            KeyCode::PageUp => self.step(-PAGE_ROWS, figures),
            KeyCode::PageDown => self.step(PAGE_ROWS, figures),
            KeyCode::Home => self.step(isize::MIN, figures),
            KeyCode::End => self.step(isize::MAX, figures),
            KeyCode::Char('s') => {
                let sort = if self.shows_tasks { &mut self.task_sort } else { &mut self.group_sort };
                *sort = match *sort {
                    Sort::Name => Sort::Rate,
                    Sort::Rate => Sort::Iops,
                    Sort::Iops if figures.no_daemon.is_none() => Sort::P99,
                    Sort::Iops | Sort::P99 if !self.shows_tasks && figures.has_stalls() => Sort::Stall,
                    Sort::Iops | Sort::P99 | Sort::Stall => Sort::Name,
                };
            }
            KeyCode::Char('t') | KeyCode::Tab => self.shows_tasks = !self.shows_tasks,
            KeyCode::Char('w') => self.start_input("weight=", figures),
            KeyCode::Char('m') => self.start_input("max=", figures),
            KeyCode::Char('e') => self.start_input("", figures),
            _ => {}
        }
        None
    }

    fn step(&mut self, rows: isize, figures: &Figures) {
        let row = self.row(figures).saturating_add_signed(rows);
        if self.shows_tasks {
            self.task_row = row;
        } else {
            let groups = figures.groups(self.group_sort);
            self.group = groups.get(row).or(groups.last()).map(|(name, _)| (*name).to_owned());
        }
    }

    fn start_input(&mut self, start: &str, figures: &Figures) {
        if figures.no_daemon.is_some() {
            self.message =
                Some("changes need a daemon: put the cgroup in a policy, and run iofair serve".into());
        } else if self.shows_tasks {
            self.message = Some("settings belong to groups: press t and choose one".into());
        } else {
            self.step(0, figures);
            self.input = self.group.clone().map(|group| (group, start.to_owned()));
        }
    }

    fn type_in(&mut self, key: KeyCode) -> Option<Action> {
        let (group, mut typed) = self.input.take()?;
        match key {
            KeyCode::Esc => return None,
            KeyCode::Enter => {
                // `set` takes an empty value for the default, but here it is a change of mind.
                let is_empty = typed.trim().is_empty() || typed.trim().ends_with('=');
                return (!is_empty).then(|| Action::Set { group, assignments: assignments(&typed) });
            }
            KeyCode::Backspace => drop(typed.pop()),
            KeyCode::Char(c) if typed.len() < LONGEST_INPUT_BYTES => typed.push(c),
            _ => {}
        }
        self.input = Some((group, typed));
        None
    }
}

/// Splits before each word with `=`, since a value may have spaces: `max=10 MB/s burst=1s`.
fn assignments(typed: &str) -> Vec<String> {
    let mut assignments: Vec<String> = Vec::new();
    for word in typed.split_whitespace() {
        match assignments.last_mut() {
            Some(last) if !word.contains('=') => *last += &format!(" {word}"),
            _ => assignments.push(word.to_owned()),
        }
    }
    assignments
}
