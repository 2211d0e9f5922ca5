//! A table whose keys are never used twice, so that an event cannot outlive its flow.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Key {
    index: u32,
    generation: u32,
}

impl From<Key> for u64 {
    fn from(key: Key) -> Self {
        u64::from(key.generation) << u32::BITS | u64::from(key.index)
    }
}

impl From<u64> for Key {
    fn from(bits: u64) -> Self {
        Self { index: bits as u32, generation: (bits >> u32::BITS) as u32 }
    }
}

pub(super) struct Slab<T> {
    places: Vec<(u32, Option<T>)>,
    vacant: Vec<u32>,
}

impl<T> Default for Slab<T> {
    fn default() -> Self {
        Self { places: Vec::new(), vacant: Vec::new() }
    }
}

impl<T> Slab<T> {
    pub fn insert(&mut self, value: T) -> Key {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.places.push((0, None));
            self.places.len() as u32 - 1
        });
        let (generation, place) = &mut self.places[index as usize];
        *place = Some(value);
        Key { index, generation: *generation }
    }

    pub fn get(&mut self, key: Key) -> Option<&mut T> {
        self.places.get_mut(key.index as usize).filter(|place| place.0 == key.generation)?.1.as_mut()
    }

    pub fn drain(&mut self) -> Vec<T> {
        std::mem::take(self).places.into_iter().filter_map(|(_, value)| value).collect()
    }

    pub fn remove(&mut self, key: Key) -> Option<T> {
        self.get(key)?;
        self.vacant.push(key.index);
        let (generation, place) = &mut self.places[key.index as usize];
        *generation = generation.wrapping_add(1);
        place.take()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_key_does_not_name_the_next_owner_of_its_place() {
        let mut slab = Slab::default();
        let stale = slab.insert("closed");
        slab.remove(stale);
        let fresh = slab.insert("new");
        assert_eq!((fresh.index, slab.remove(u64::from(stale).into())), (stale.index, None));
        assert_eq!(slab.get(u64::from(fresh).into()), Some(&mut "new"));
    }
}
