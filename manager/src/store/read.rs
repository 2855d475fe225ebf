//! Reading profiles, tokens and documents.

use ebbtide_scheduler::Instant;
use ebbtide_scheduler::profile::Profile;
use serde::de::DeserializeOwned;
use serde_json::from_str;
use sqlx::{FromRow, query_as};

use super::{Document, Store, StoreError};
use crate::model::{Digest, IssuedToken};
use crate::records::{Stored, from_json};

#[derive(FromRow)]
struct TokenRow {
    name: String,
    role: String,
    sha256: Digest,
    issued_at: i64,
}

impl Store {
    pub async fn profile(&self, name: &str) -> Result<Option<Profile>, StoreError> {
        let row = query_as("SELECT profile FROM profiles WHERE name = ?").bind(name);
        let row: Option<(String,)> = self.fetch(row).await?.pop();
        Ok(row.map(|(profile,)| from_json(&profile)).transpose()?)
    }

    pub async fn tokens(&self) -> Result<Vec<IssuedToken>, StoreError> {
        let rows = query_as("SELECT name, role, sha256, issued_at FROM tokens ORDER BY name");
        let token = |TokenRow { name, role, sha256, issued_at }| {
            let issued_at = Instant::from_millis(issued_at);
            Ok(IssuedToken { name, role: from_str(&role)?, digest: sha256, issued_at })
        };
        self.fetch(rows).await?.into_iter().map(token).collect()
    }

    /// For the scheduler's types.
    pub async fn record<T: Stored + Default>(&self, document: Document) -> Result<T, StoreError> {
        Ok(self.content(document).await?.as_deref().map(from_json).transpose()?.unwrap_or_default())
    }

    pub async fn document<T: DeserializeOwned + Default>(
        &self,
        document: Document,
    ) -> Result<T, StoreError> {
        Ok(self.content(document).await?.as_deref().map(from_str).transpose()?.unwrap_or_default())
    }

    async fn content(&self, document: Document) -> Result<Option<String>, StoreError> {
        let row = query_as("SELECT content FROM documents WHERE name = ?").bind(document.name());
        Ok(self.fetch(row).await?.pop().map(|(content,)| content))
    }
}
