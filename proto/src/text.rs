//! Wording shared by messages, findings and tables.

/// Makes text from outside safe to print: control and direction characters become spaces.
pub fn printable(text: &str) -> String {
    text.replace(is_unprintable, " ")
}

fn is_unprintable(c: char) -> bool {
    let changes_direction = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    c.is_control() || changes_direction
}

/// Cuts text after so many characters, and marks the cut with three dots.
pub fn shorten(text: &str, most_chars: usize) -> String {
    match text.char_indices().nth(most_chars) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

/// A command as it could be typed in a shell.
pub fn command_line(words: &[String]) -> String {
    let quoted: Vec<_> = words.iter().map(|word| shell_word(word)).collect();
    quoted.join(" ")
}

fn shell_word(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./=:,+@%".contains(c);
    if !word.is_empty() && word.chars().all(is_plain) {
        return word.to_owned();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// A command for a report to suggest, which means the same once it is printed and pasted.
///
/// A report prints a line break as a space, and a backtick ends a command in it. So a word that has
/// such a character is written with escapes, as `$'...'`, which bash and zsh read.
pub fn suggested_command(words: &[String]) -> String {
    let quoted: Vec<_> = words.iter().map(|word| suggested_word(word)).collect();
    quoted.join(" ")
}

/// One word of a [`suggested_command`].
pub fn suggested_word(word: &str) -> String {
    let needs_escape = |c: char| c == '`' || is_unprintable(c);
    if !word.contains(needs_escape) {
        return shell_word(word);
    }
    let mut escaped = String::new();
    for c in word.chars() {
        if c == '\n' {
            escaped += r"\n";
        } else if needs_escape(c) || c == '\'' || c == '\\' {
            // Not `\'`, which would end the quotation in a shell that does not know `$'`.
            for byte in c.to_string().bytes() {
                escaped += &format!(r"\{byte:03o}");
            }
        } else {
            escaped.push(c);
        }
    }
    format!("$'{escaped}'")
}

/// A number with its noun: "1 node", "3 nodes".
pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    let number = number.try_into().unwrap_or(u64::MAX);
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A size in the largest binary unit that it fills: "11.0 GiB".
pub fn bytes(bytes: u64) -> String {
    let (unit, shift) = [("TiB", 40), ("GiB", 30), ("MiB", 20)]
        .into_iter()
        .find(|(_, shift)| bytes >> shift > 0)
        .unwrap_or(("KiB", 10));
    format!("{:.1} {unit}", bytes as f64 / (1u64 << shift) as f64)
}

/// The speed of a link, to about three figures: "383 Mbit/s", "9.41 Gbit/s".
pub fn bit_rate(gbit_per_s: f64) -> String {
    let (value, unit) = if gbit_per_s < 0.9995 {
        (gbit_per_s * 1000.0, "Mbit/s")
    } else {
        (gbit_per_s, "Gbit/s")
    };
    let scale = match value {
        ..10.0 => 100.0,
        ..100.0 => 10.0,
        _ => 1.0,
    };
    format!("{} {unit}", (value * scale).round() / scale)
}

/// A time to the nearest second, minute or hour: "45s", "2m05s", "4h00m", "7d00h".
pub fn duration(ms: u64) -> String {
    const DAY: u64 = 24 * 3600;
    const TWO_DAYS: u64 = 2 * DAY;
    match ms.saturating_add(500) / 1000 {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ ..TWO_DAYS => format!("{}h{:02}m", seconds / 3600, seconds % 3600 / 60),
        seconds => format!("{}d{:02}h", seconds / DAY, seconds % DAY / 3600),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_read_as_people_write_them() {
        assert_eq!(
            [duration(400), duration(59_600), duration(14_400_000)],
            ["0s", "1m00s", "4h00m"]
        );
        assert_eq!(duration(170 * 3_600_000), "7d02h");
        assert_eq!([bytes(512), bytes(11 << 30)], ["0.5 KiB", "11.0 GiB"]);
        assert_eq!([count(1, "node"), count(0, "node")], ["1 node", "0 nodes"]);
        assert_eq!(
            [0.3826, 9.412, 400.0].map(bit_rate),
            ["383 Mbit/s", "9.41 Gbit/s", "400 Gbit/s"]
        );
        assert_eq!(shorten("ééé", 2), "éé...");
    }

    #[test]
    fn escape_sequences_lose_their_escape() {
        assert_eq!(printable("a\x1b[2J\r\n\u{9b}\u{202e}é"), "a [2J    é");
    }
}
