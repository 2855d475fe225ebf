//! Finding retired jobs by when they ended, or by words.

use ebbtide_scheduler::JobId;
use itertools::Itertools;
use sqlx::query_as;

use super::{Store, StoreError, sql_id};

/// One query looks at no more ids than this, however few of them match.
const IDS_A_PAGE: i64 = 5000;

impl Store {
    /// The `most` retired jobs that ended last, latest first.
    pub async fn last_ended_jobs(&self, most: usize) -> Result<Vec<JobId>, StoreError> {
        let ids = query_as("SELECT id FROM jobs WHERE retired ORDER BY ended_at DESC LIMIT ?");
        let ids = self.fetch(ids.bind(most as u32)).await?;
        Ok(ids.into_iter().map(|(id,)| JobId(id)).collect())
    }

    /// The retired jobs whose id, name and state hold all the lower-case `words`, in any case. Of
    /// many, the `most` with the highest ids.
    pub async fn search_past_jobs(
        &self,
        words: &[String],
        most: usize,
    ) -> Result<Vec<JobId>, StoreError> {
        let patterns: Vec<_> = words.iter().map(|word| pattern(word)).collect();
        let patterns = serde_json::to_string(&patterns)?;
        let (mut found, mut last) = (Vec::new(), sql_id(self.last_job_id().await?));
        while last > 0 && found.len() < most {
            let page = query_as(
                "WITH patterns AS MATERIALIZED (SELECT value FROM json_each(?1))
                 SELECT id FROM jobs INDEXED BY jobs_by_words
                 WHERE retired AND id <= ?2 AND id > ?2 - ?3
                     AND NOT EXISTS (SELECT 1 FROM patterns WHERE words NOT GLOB value)
                 ORDER BY id DESC LIMIT ?4",
            );
            let page = page.bind(&patterns).bind(last).bind(IDS_A_PAGE);
            let ids = self.fetch(page.bind((most - found.len()) as u32)).await?;
            found.extend(ids.into_iter().map(|(id,)| JobId(id)));
            last -= IDS_A_PAGE;
        }
        Ok(found)
    }
}

/// SQLite's `LIKE` knows only ASCII's cases, so this is a `GLOB` with both cases of each letter.
fn pattern(word: &str) -> String {
    let class = |letter: char| match letter {
        '*' | '?' | '[' => format!("[{letter}]"),
        _ if letter.is_alphabetic() => {
            let upper = letter.to_uppercase().exactly_one().unwrap_or(letter);
            format!("[{letter}{upper}]")
        }
        _ => letter.into(),
    };
    format!("*{}*", word.chars().map(class).collect::<String>())
}
