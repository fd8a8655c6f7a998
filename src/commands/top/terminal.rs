//! The terminal while `top` has it.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crossterm::event::{self, Event, KeyEvent};
use crossterm::style::{Attribute, Print, SetAttribute};
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::screen::{Line, Style};

/// Dropping it gives the terminal back as it was.
pub struct Terminal {
    stop: Arc<AtomicBool>,
}

impl Terminal {
    pub fn take() -> io::Result<Self> {
        let stop = Arc::default();
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, Arc::clone(&stop))?;
        }
        terminal::enable_raw_mode()?;
        let taken = Self { stop };
        execute!(io::stdout(), terminal::EnterAlternateScreen, terminal::DisableLineWrap, cursor::Hide)?;
        Ok(taken)
    }

    pub fn is_told_to_stop(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }

    /// Columns and rows. A serial line reports none.
    pub fn size(&self) -> (usize, usize) {
        let size = terminal::size().ok().filter(|(columns, rows)| *columns > 0 && *rows > 0);
        size.map_or((80, 24), |(columns, rows)| (columns.into(), rows.into()))
    }

    /// In one write, and without clearing the screen first, so that nothing flickers.
    pub fn show(&mut self, lines: &[Line]) -> io::Result<()> {
        let mut frame = Vec::new();
        for (row, line) in (0..u16::MAX).zip(lines) {
            let style = match line.style {
                Style::Plain => Attribute::Reset,
                Style::Strong => Attribute::Bold,
                Style::Chosen => Attribute::Reverse,
            };
            queue!(frame, cursor::MoveTo(0, row), Clear(ClearType::CurrentLine), SetAttribute(style))?;
            queue!(frame, Print(&line.text), SetAttribute(Attribute::Reset))?;
        }
        let mut out = io::stdout().lock();
        out.write_all(&frame).and_then(|()| out.flush())
    }

    /// `None` when the time is up, or the size has changed.
    pub fn key(&mut self, patience: Duration) -> io::Result<Option<KeyEvent>> {
        Ok(match event::poll(patience)?.then(event::read).transpose()? {
            Some(Event::Key(key)) => Some(key),
            _ => None,
        })
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        // They fail only when the terminal has gone.
        let _ =
            execute!(io::stdout(), cursor::Show, terminal::EnableLineWrap, terminal::LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
    }
}
