void classify(const {{ name }}_frame &frame) {
  {{ name }}_answer answer;
  const unsigned long start = millis();
  if ({{ name }}_classify(&frame, &answer, arena) < 0) {
    Serial.println("The frame could not be classified.");
    return;
  }
  const unsigned long took = millis() - start;
  if (!answer.sure) Serial.print("not sure, perhaps ");
  Serial.print({{ name }}_classes[answer.index]);
  Serial.print(", ");
  Serial.print(answer.per_mille / 10);
  Serial.print("%, in ");
  Serial.print(took);
  Serial.println(" ms");
}
