//! The nodes: a document of all, and a row for each that has reported since it was written.

use std::collections::HashMap;

use ebbtide_scheduler::cluster::Node;
use sqlx::{SqliteConnection, query, query_as};

use super::{Document, Store, StoreError};
use crate::records::{from_json, to_json};

impl Store {
    pub async fn nodes(&self) -> Result<Vec<Node>, StoreError> {
        let updates = self.fetch(query_as("SELECT name, record FROM node_updates")).await?;
        let updates: HashMap<String, String> = updates.into_iter().collect();
        let updated = |node: Node| match updates.get(node.name.as_str()) {
            Some(record) => Ok(from_json(record)?),
            None => Ok(node),
        };
        self.record::<Vec<Node>>(Document::Nodes).await?.into_iter().map(updated).collect()
    }
}

pub(super) async fn put_all(nodes: Vec<Node>, db: &mut SqliteConnection) -> Result<(), StoreError> {
    query("DELETE FROM node_updates").execute(&mut *db).await?;
    let put = query("REPLACE INTO documents VALUES (?, ?)").bind(Document::Nodes.name());
    put.bind(to_json(&nodes)?).execute(db).await?;
    Ok(())
}

pub(super) async fn put_one(node: &Node, db: &mut SqliteConnection) -> Result<(), StoreError> {
    let put = query("REPLACE INTO node_updates VALUES (?, ?)").bind(node.name.as_str());
    put.bind(to_json(node)?).execute(db).await?;
    Ok(())
}
