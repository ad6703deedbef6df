"""What the users of one machine share: the state folder, the history, and marks on the device."""
