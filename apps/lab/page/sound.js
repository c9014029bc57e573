// A point as a chord: each expert has its own note and timbre, as loud as its weight.

// A pentatonic scale, so that any two notes agree. A timbre is the strength of each harmonic.
const VOICES = [
  { hertz: 261.63, harmonics: [1] },
  { hertz: 293.66, harmonics: [1, 0.6] },
  { hertz: 329.63, harmonics: [1, 0, 0.5] },
  { hertz: 392.0, harmonics: [1, 0.5, 0.33, 0.25, 0.2] },
  { hertz: 440.0, harmonics: [1, 0, 0.33, 0, 0.2, 0, 0.14] },
  { hertz: 523.25, harmonics: [1, 0, 0, 0.5] },
  { hertz: 587.33, harmonics: [0.5, 1, 0.3] },
  { hertz: 659.26, harmonics: [1, 0.3, 0, 0, 0.3] },
];
const LOUDEST = 0.2;
const SECONDS = 0.6;
const LEAST_GAP_SECONDS = 0.08; // A pointer that sweeps over the points must not pile up notes.

export class Sound {
  constructor() {
    /** @type {AudioContext | null} */
    this.audio = null;
    this.lastPlayed = -Infinity;
  }

  /** @param {boolean} on */
  turn(on) {
    if (this.audio) this.audio.close();
    this.audio = on ? new AudioContext() : null;
  }

  /** @param {import("./types.js").Choice[]} choices */
  play(choices) {
    const { audio } = this;
    const seconds = performance.now() / 1000;
    if (!audio || seconds - this.lastPlayed < LEAST_GAP_SECONDS) return;
    this.lastPlayed = seconds;
    const now = audio.currentTime;
    for (const { expert, weight } of choices.filter((choice) => !choice.dropped)) {
      const { hertz, harmonics } = VOICES[expert];
      const periodicWave = new PeriodicWave(audio, { imag: [0, ...harmonics] });
      const note = new OscillatorNode(audio, { frequency: hertz, periodicWave });
      const envelope = new GainNode(audio, { gain: 0 });
      envelope.gain.setValueAtTime(0, now);
      envelope.gain.linearRampToValueAtTime(LOUDEST * weight, now + 0.015);
      envelope.gain.setTargetAtTime(0, now + 0.015, SECONDS / 6);
      note.connect(envelope).connect(audio.destination);
      note.start(now);
      note.stop(now + SECONDS);
    }
  }
}
